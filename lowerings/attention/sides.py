"""Translates what the graph combines with the scores, such as masks, biases and dropout, into terms of a formula.

The kernel computes these *sides* itself where it can, so that they never take memory. It loads the others.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.formula import Dim, Dims, Term, apply, cast, compare, constant, load
from inductor_ext.lowerings.attention.axes import Axes, broadcast_from, flat, rearranges, shape_of
from inductor_ext.lowerings.attention.pointwise import COSTLY, converted, is_translatable, translate
from inductor_ext.lowerings.attention.search import softmax_parts
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten

# A kernel computes a side of up to this many operations, if that side varies along the queries or the keys, but not
# along both. The next two limits are for a side that varies along both, and for one that is also too large to store.
_MOST_FOR_VECTOR, _MOST_FOR_MATRIX, _MOST_OF_ALL = 8, 32, 96
NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class RandomKeys:
    """Stands for a tensor of random 32-bit integers that the graph is yet to get, in place of the node ``replaces``."""

    replaces: fx.Node
    axes: Dim


@dataclass(frozen=True)
class EagerMask:
    """Stands for the mask that eager's dropout draws at the node ``replaces``, which ``fallback_random`` keeps."""

    replaces: fx.Node


class _OtherSoftmax(Exception):
    """Ends the translation of a side that is computed from another softmax."""


class Sides:
    """``special`` may give the term of a node. ``free`` holds the dimensions of the queries and of the keys."""

    def __init__(
        self,
        axes: Axes,
        batch: Dim,
        free: tuple[Dim, Dim],
        most_stored: int,
        special: Callable[[fx.Node, Dims], Term | None],
        draws_dropout: bool,
    ) -> None:
        self._axes, self._batch, self._free, self._most_stored = axes, batch, free, most_stored
        self._special, self._draws_dropout = special, draws_dropout and not config.fallback_random
        self._known: dict[tuple[fx.Node, Dims], Term] = {}
        self._coins: list[fx.Node] = []
        self._too_costly: set[Term] = set()  # These are the loads of the sides that were not worth computing.

    def __call__(self, node: fx.Node, dims: Dims) -> Term:
        """Returns the term of ``node`` as an operand of an op whose result has ``dims``."""
        try:
            return self._operand(node, dims)
        except _OtherSoftmax:
            return _loaded(node, broadcast_from(node, dims))

    def dropout_escapes(self, region: Collection[fx.Node]) -> bool:
        """Whether an op outside the kernels reads a dropout mask that the kernels draw in a way of their own."""
        inlined = {node for (node, _), term in self._known.items() if any(map(_is_random, term.parts))}
        reached = list(self._coins)
        for node in reached:
            reached += [user for user in node.users if user not in region and user not in reached]
        return not inlined.issuperset(reached)

    def _operand(self, node: fx.Node, dims: Dims) -> Term:
        value = node.meta["val"]
        if not isinstance(value, Tensor):
            return _number(node)
        key = node, tuple(map(self._axes.leaves, broadcast_from(node, dims)))
        if key not in self._known:
            self._known[key] = self._special(*key) or self._computed(*key) or _loaded(*key)
        return self._known[key]

    def _computed(self, node: Any, dims: Dims) -> Term | None:
        dtype = node.meta["val"].dtype
        if softmax_parts(node):
            raise _OtherSoftmax
        if rearranges(node):
            earlier = self._axes.before(node, dims)
            return None if earlier is None else self._operand(node.args[0], earlier)
        if (filler := _filler(node)) is not None:
            term = _number(filler) if isinstance(filler, fx.Node) else constant(filler, dtype)
            return converted(term, None, dtype)
        if node.target is torch.ops.prims.iota.default:
            return _counted(node, dims[0])
        if coin := self._coin(node, dims):
            return coin
        is_pointwise = is_translatable(node)
        found = translate(node, lambda each: self._operand(each, dims)) if is_pointwise else self._gathered(node, dims)
        if found and not self._is_worth_computing(found):
            self._too_costly.add(_loaded(node, dims))
            return None
        return found

    def _index(self, node: Any, dims: Dims) -> Term:
        """Returns the indices of a gather. If a step on the way to them has to be stored, they are stored instead."""
        dims = tuple(map(self._axes.leaves, broadcast_from(node, dims)))
        if rearranges(node) and (earlier := self._axes.before(node, dims)) is not None:
            return self._index(node.args[0], earlier)
        term = self._operand(node, dims)
        is_stored = any(part in self._too_costly and part.axes == term.axes for part in term.parts)
        return _loaded(node, dims) if is_stored else term

    def _is_worth_computing(self, term: Term) -> bool:
        operations = [part for part in term.parts if part.op not in ("constant", "cast", "position")]
        is_costly = any(part.op in COSTLY or (part.op == "load" and part.operands) for part in operations)
        if term.givens or any(map(_is_random, term.parts)):
            return True
        if any(term.axes.isdisjoint(self._axes.leaves(dim)) for dim in self._free if dim):
            return not is_costly and len(operations) <= _MOST_FOR_VECTOR
        # A costly side is stored if several heads or samples share it, and it takes no more memory than the matrices.
        is_shared = not term.axes.issuperset(self._axes.leaves(self._batch))
        if is_shared and self._axes.typical(term.axes) <= self._most_stored:
            return not is_costly and len(operations) <= _MOST_FOR_MATRIX
        return len(operations) <= _MOST_OF_ALL

    def _gathered(self, node: Any, dims: Dims) -> Term | None:
        """Returns a load at computed indices, if ``node`` is a gather."""
        index: list[Dim | Term]
        if node.target is aten.gather.default:
            index = list(dims)
            index[node.args[1]] = self._index(node.args[2], dims)
        elif node.target is aten.embedding.default:
            index = [self._index(node.args[1], dims[:-1]), dims[-1]]
        elif node.target is aten.index.Tensor:
            chosen = [place for place, each in enumerate(node.args[1]) if each is not None]
            indices = node.args[1][chosen[0] : chosen[-1] + 1]
            if len(indices) != len(chosen) or any(dtype_of(each) not in (torch.int32, torch.int64) for each in indices):
                return None
            end = len(dims) - (len(shape_of(node.args[0])) - chosen[-1] - 1)
            index = [*dims[: chosen[0]], *(self._index(each, dims[chosen[0] : end]) for each in indices), *dims[end:]]
        else:
            return None
        return load(node.args[0], tuple(index), node.meta["val"].dtype) if shape_of(node.args[0]) else None

    def _coin(self, node: Any, dims: Dims) -> Term | None:
        """Returns a cheap form of ``rand() > p``, which is the mask of a dropout, if ``node`` is one.

        Each kernel draws the mask again, and Philox would cost more than all its other work. So Philox draws one random
        integer for each query and one for each key, and their product modulo 2**32 decides. Since the first factor is
        odd, the products of one row are uniform and independent. Those of several rows are very nearly so.
        """
        if not self._draws_dropout or node.target is not aten.gt.Scalar or not isinstance(node.args[1], float):
            return None
        source, chance = node.args
        is_whole = set(flat(dims)) == set(self._axes.leaves(self._batch + flat(self._free)))
        if source.target is not aten.rand.default or len(source.users) > 1 or not is_whole or not 0 <= chance < 1:
            return None
        first, second = (self._axes.leaves(self._batch + dim) for dim in self._free)
        odd, other = (load(RandomKeys(source, axes), (axes,), torch.int32) for axes in (first, second))
        self._coins.append(node)
        return compare("ge", apply("mul", apply("bitwise_or", odd, 1), other), math.floor(chance * 2**32) - 2**31)


def _is_random(term: Term) -> bool:
    return term.op == "load" and isinstance(term.args[0], RandomKeys)


def _loaded(node: fx.Node, dims: Dims) -> Term:
    return load(node, dims, node.meta["val"].dtype)


def _number(node: fx.Node) -> Term:
    """Returns the term of a symbolic number, which a kernel gets as a tensor with no dimensions."""
    value = node.meta["val"]
    kind = NUMBER_TYPES.get(type(value)) or torch.tensor(value).dtype
    if type(value) not in NUMBER_TYPES:
        return constant(value, kind)
    return constant(value.node.expr, kind) if value.node.expr.is_number else load(node, (), kind)


def _filler(node: Any) -> Any:
    """Returns the number or the node that ``node`` is filled with, or None."""
    if packet_of(node) in (aten.full, aten.scalar_tensor):
        return node.args[packet_of(node) is aten.full]
    if node.target is aten.lift_fresh_copy.default and node.args[0].op == "get_attr" and not shape_of(node):
        tensor = getattr(node.graph.owning_module, node.args[0].target)
        with unset_fake_temporarily():
            return tensor.item() if type(tensor) is Tensor and not tensor.is_complex() else None
    return None


def _counted(node: Any, dim: Dim) -> Term:
    dtype = node.meta["val"].dtype
    term = Term("position", (dim,), dtype) if dim else constant(0, dtype)
    for op, name, idle in (("mul", "step", 1), ("add", "start", 0)):
        if (value := node.kwargs[name]) != idle:
            term = apply(op, term, cast(_number(value), dtype) if isinstance(value, fx.Node) else value)
    return term
