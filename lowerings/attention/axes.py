"""Follows the axes of the score space through reshapes and permutations, so that no spelling of them matters."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.arithmetic import traced_hint
from inductor_ext.codegen.common.formula import Dim, Dims
from inductor_ext.lowerings.common.graph_queries import has_same_shape

aten = torch.ops.aten
Size = Any  # A size is an int or a SymInt.

_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze),
    *(aten.alias, aten.detach, aten.clone),
)


def shape_of(node: Any) -> Sequence[Size]:
    return node.meta["val"].shape


def is_same(first: Size, second: Size) -> bool:
    return statically_known_true(first == second)


def rearranges(node: fx.Node) -> bool:
    """Whether ``node`` holds each element of its first argument, and nothing else."""
    if packet_of(node) is aten.slice:
        return has_same_shape(node, node.args[0])
    return node.target is not aten.view.dtype and packet_of(node) in (*_RESHAPES, aten.permute, aten.expand)


def flat(dims: Sequence[Dim]) -> Dim:
    return tuple(axis for dim in dims for axis in dim)


class Axes:
    """The axes of one attention. A dimension of size one has no axis, and a reshape may split an axis into several."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self._parts: dict[int, Dim] = {}
        self._named: dict[object, Dim] = {}

    def named(self, name: object, size: Size) -> Dim:
        """Returns the dimension of this name, and makes an axis for it on the first call."""
        if name not in self._named:
            self._named[name] = self._new(size)
        return self.leaves(self._named[name])

    def leaves(self, dim: Dim) -> Dim:
        """Returns ``dim`` with each axis that has been split replaced by its parts."""
        return flat([self.leaves(self._parts[axis]) if axis in self._parts else (axis,) for axis in dim])

    def extent(self, dim: Collection[int]) -> Size:
        return math.prod(self.sizes[axis] for axis in dim)

    def typical(self, dim: Collection[int]) -> int:
        return math.prod(traced_hint(self.sizes[axis]) for axis in dim)

    def after(self, node: Any, dims: Dims, whole: Collection[int] = ()) -> Dims | None:
        """Returns the dimensions of a node that ``rearranges`` a tensor with ``dims``, or None if they cannot be told.

        The axes in ``whole`` may not be split.
        """
        if packet_of(node) is aten.permute:
            return tuple(dims[each] for each in node.args[1])
        if packet_of(node) is aten.expand:
            return ((),) * (len(shape_of(node)) - len(dims)) + dims
        return self._regrouped(dims, shape_of(node), whole)

    def before(self, node: Any, dims: Dims, whole: Collection[int] = ()) -> Dims | None:
        """Does the reverse of ``after``."""
        if packet_of(node) is aten.permute:
            places = [each % len(dims) for each in node.args[1]]
            return tuple(dims[places.index(dim)] for dim in range(len(dims)))
        if packet_of(node) is aten.expand:
            return broadcast_from(node.args[0], dims)
        return self._regrouped(dims, shape_of(node.args[0]), whole)

    def _new(self, size: Size) -> Dim:
        if is_same(size, 1):
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def _regrouped(self, dims: Dims, shape: Sequence[Size], whole: Collection[int]) -> Dims | None:
        groups = self._grouped(self.leaves(flat(dims)), [size for size in shape if not is_same(size, 1)], whole)
        if groups is None:
            return None
        remaining = iter(groups)
        return tuple(() if is_same(size, 1) else next(remaining) for size in shape)

    def _grouped(self, axes: Dim, sizes: list[Size], whole: Collection[int]) -> list[Dim] | None:
        """Deals ``axes`` out to ``sizes``, whose product is known to be that of the axes."""
        if not axes or not sizes:
            return None if axes or sizes else []
        if len(sizes) == 1:
            return [axes]
        for count in range(1, len(axes)):
            if is_same(self.extent(axes[:count]), sizes[0]):
                rest = self._grouped(axes[count:], sizes[1:], whole)
                return rest and [axes[:count], *rest]
            if is_same(self.extent(axes[count:]), sizes[-1]):
                rest = self._grouped(axes[:count], sizes[:-1], whole)
                return rest and [*rest, axes[count:]]
        parts = self._split(axes, sizes, whole)
        return self._grouped(parts, sizes, whole) if parts else None

    def _split(self, axes: Dim, sizes: list[Size], whole: Collection[int]) -> Dim | None:
        """Splits the axis in which the first of ``sizes`` ends, and returns ``axes`` with its parts."""
        count = next((n for n in range(len(axes)) if self.typical(axes[: n + 1]) > traced_hint(sizes[0])), None)
        if count is None or axes[count] in whole:
            return None
        parts = sizes
        if len(axes) > 1:
            size, before = self.sizes[axes[count]], self.extent(axes[:count])
            outer = sizes[0] // before
            if traced_hint(outer) < 2 or not (
                is_same(outer * before, sizes[0]) and is_same(size // outer * outer, size)
            ):
                return None
            parts = [outer, size // outer]
        self._parts[axes[count]] = flat([self._new(each) for each in parts])
        return self.leaves(axes)


def broadcast_from(operand: Any, dims: Dims) -> Dims:
    """Returns the dimensions of ``operand``, given those of a result to whose shape it is broadcast."""
    shape = shape_of(operand)
    return tuple(() if is_same(size, 1) else dim for size, dim in zip(shape, dims[len(dims) - len(shape) :]))
