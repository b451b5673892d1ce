"""Attention sinks: a column that is concatenated to the scores before the softmax, and sliced off after it.

While a tensor has that column, its term is a pair of the term for the keys and the term for the sink.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from inductor_ext.codegen.common.attention import PROBABILITY
from inductor_ext.codegen.common.formula import Dim, Dims, Term, cast, constant, given
from inductor_ext.lowerings.attention.axes import Axes, flat, is_same, shape_of
from inductor_ext.lowerings.attention.search import NotFusible

SINK_PROBABILITY = given("sink probability")

SideOf = Callable[[fx.Node, Dims], Term]


def separated(term: Term) -> tuple[Term, Term | None]:
    """Returns the term for the keys, and the term for the sink if there is one."""
    if all(part.op != "pair" for part in term.parts):
        return term, None

    def chosen(number: int) -> Term:
        return term.rewritten(lambda part: part.args[number] if part.op == "pair" else part)

    return chosen(0), chosen(1)


class Sink:
    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._keys: Dim = ()
        self._extended: Dim = ()  # This axis runs over the keys and the sink.
        self._is_first = False

    @property
    def exists(self) -> bool:
        return bool(self._extended)

    def is_in(self, dims: Dims) -> bool:
        return not set(self._axes.leaves(self._extended)).isdisjoint(flat(dims))

    def without(self, dim: Dim) -> Dim:
        return self._axes.leaves(self._keys) if self.exists and dim == self._extended else dim

    def probabilities(self, over: Dim) -> Term:
        if self.exists and over != self._extended:
            raise NotFusible("a column is concatenated to its scores, but the softmax does not run over that column")
        return _pair(PROBABILITY, SINK_PROBABILITY) if self.exists else PROBABILITY

    def after(
        self, node: Any, dims: Dims, term: Term, region: Collection[fx.Node], side: SideOf
    ) -> tuple[Dims, Term] | None:
        """Returns the dimensions and the term of a ``cat`` or a ``slice``, if it adds the sink or separates it."""
        place = (node.args[1] if len(node.args) > 1 else 0) % len(dims)
        if node.target is torch.ops.aten.cat.default:
            return self._concatenated(node, dims, place, term, region, side)
        if not self.exists or dims[place] != self._extended or node.args[4:] not in ((), (1,)):
            return None
        of_keys, of_sink = separated(term)
        if not (of_keys.axes | (of_sink or of_keys).axes).isdisjoint(self._extended):
            raise NotFusible("an operand differs between its keys and its sink")
        if self._picks_keys(node.args[2], shape_of(node)[place]):
            return _with(dims, place, self._keys), of_keys
        start = node.args[2].meta["val"] if isinstance(node.args[2], fx.Node) else node.args[2] or 0
        places = [0] if self._is_first else [-1, self._axes.extent(self._keys)]
        is_sink = is_same(shape_of(node)[place], 1) and any(is_same(start, each) for each in places)
        return (_with(dims, place, ()), of_sink or of_keys) if is_sink else None

    def scattered(self, node: Any, dims: Dims, side: SideOf) -> Term | None:
        """Returns the term of a ``slice_scatter`` into zeros, if it is the gradient of slicing the sink off."""
        _, source, place, start, *rest = node.args
        if not self.exists or dims[place] != self._extended or rest[1:] not in ([], [1]):
            return None
        if not self._picks_keys(start, shape_of(source)[place]):
            return None
        return _pair(side(source, _with(dims, place % len(dims), self._keys)), constant(0))

    def _concatenated(
        self, node: Any, dims: Dims, place: int, term: Term, region: Collection[fx.Node], side: SideOf
    ) -> tuple[Dims, Term] | None:
        others = [each for each in node.args[0] if each not in region]
        if self.exists or len(node.args[0]) != 2 or len(others) != 1 or len(shape_of(others[0])) != len(dims):
            return None
        if not is_same(shape_of(others[0])[place], 1):
            return None
        self._keys, self._is_first = dims[place], node.args[0][0] is others[0]
        self._extended = self._axes.named("keys and sink", shape_of(node)[place])
        sink = cast(side(others[0], _with(dims, place, ())), torch.float32)
        return _with(dims, place, self._extended), _pair(term, sink)

    def _picks_keys(self, start: Any, length: Any) -> bool:
        return (start or 0) == self._is_first and is_same(length, self._axes.extent(self._keys))


def _pair(of_keys: Term, of_sink: Term) -> Term:
    return Term("pair", (of_keys, of_sink), of_keys.dtype)


def _with(dims: Dims, place: int, dim: Dim) -> Dims:
    return (*dims[:place], dim, *dims[place + 1 :])
