"""Follows the matrices of a product back to the tensors that hold their data, and its result on to its last copy.

So the kernels read and write those tensors in place, and grouped heads, transposes and casts cost no copy.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.arithmetic import traced_hint
from inductor_ext.codegen.common.attention import Matrix
from inductor_ext.codegen.common.formula import Dims, load
from inductor_ext.lowerings.attention.axes import Axes, flat, is_same, rearranges, shape_of
from inductor_ext.lowerings.common.layouts import slowest_first
from inductor_ext.lowerings.common.provenance import CAST, dtype_of

aten = torch.ops.aten


class Placed(NamedTuple):
    """A tensor of the graph with its axes. It and the value that was followed to it differ by the factor ``scale``."""

    node: fx.Node
    dims: Dims
    scale: float = 1.0

    @property
    def dtype(self) -> torch.dtype:
        return self.node.meta["val"].dtype

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions, from the slowest in memory to the fastest."""
        strides = [traced_hint(stride) * bool(dim) for stride, dim in zip(self.node.meta["val"].stride(), self.dims)]
        return tuple(slowest_first(strides))

    def matrix(self, feature: int) -> Matrix:
        return Matrix(load(self.node, self.dims, self.dtype), feature, self.dtype)


def origin(axes: Axes, start: Placed, feature: int, whole: Collection[int], stops: Collection[fx.Node]) -> Placed:
    """Returns the earliest tensor that holds the matrix ``start``, and prefers one whose features are adjacent."""
    chain = [start]
    while chain[-1].node not in stops and (earlier := _step_back(axes, chain[-1], whole)):
        chain.append(earlier)
    chain = [each._replace(dims=tuple(map(axes.leaves, each.dims))) for each in reversed(chain)]
    narrowest = [each for each in chain if each.dtype == chain[0].dtype]
    return next((each for each in narrowest if _is_adjacent(each, feature)), chain[0])


def destination(axes: Axes, start: Placed, whole: Collection[int], summed: Collection[int], scales: bool) -> Placed:
    """Returns the last tensor that only copies the result ``start``. It may also sum it over the axes ``summed``."""
    last = current = start
    while len(current.node.users) == 1 and (later := _step_on(axes, current, whole, summed, scales)):
        last = current = later
    return last._replace(dims=tuple(map(axes.leaves, last.dims)))


def summed_dims(node: Any, dims: Dims) -> Dims | None:
    """Returns the dimensions of ``node``, if it is a sum of a tensor with ``dims``."""
    if packet_of(node) is not aten.sum or node.kwargs.get("dtype") not in (None, *HALF_DTYPES, torch.float32):
        return None
    return reduced_dims(node, dims)


def reduced_dims(node: Any, dims: Dims) -> Dims:
    chosen = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    chosen = [chosen] if isinstance(chosen, int) else chosen or range(len(dims))
    places = {each % len(dims) for each in chosen} if dims else set()
    keeps = node.args[2] if len(node.args) > 2 else node.kwargs.get("keepdim", False)
    return tuple(() if place in places else dim for place, dim in enumerate(dims) if keeps or place not in places)


def _step_back(axes: Axes, placed: Placed, whole: Collection[int]) -> Placed | None:
    node: Any = placed.node
    if rearranges(node):
        dims = axes.before(node, placed.dims, whole)
        # A matrix that is broadcast along its rows or its features stays as it is, since a tile needs both.
        is_kept = dims is not None and set(whole).intersection(flat(placed.dims)) <= set(flat(dims))
        return Placed(node.args[0], dims, placed.scale) if dims is not None and is_kept else None
    if node.target is CAST and placed.dtype == torch.float32 and dtype_of(node.args[0]) in HALF_DTYPES:
        return placed._replace(node=node.args[0])
    factor = _constant_factor(node)
    return Placed(node.args[0], placed.dims, placed.scale * factor) if factor else None


def _step_on(
    axes: Axes, placed: Placed, whole: Collection[int], summed: Collection[int], scales: bool
) -> Placed | None:
    (user,) = placed.node.users
    if rearranges(user):
        is_broadcast = not is_same(math.prod(shape_of(user)), math.prod(shape_of(placed.node)))
        dims = None if is_broadcast else axes.after(user, placed.dims, whole)
        return None if dims is None else Placed(user, dims, placed.scale)
    if user.target is CAST and dtype_of(user) in (*HALF_DTYPES, torch.float32):
        return placed._replace(node=user)
    if scales and (factor := _constant_factor(user)):
        return Placed(user, placed.dims, placed.scale * factor)
    dims = summed_dims(user, tuple(map(axes.leaves, placed.dims)))
    if dims is not None and summed and set(axes.leaves(flat(placed.dims))) - set(flat(dims)) == set(summed):
        return Placed(user, dims, placed.scale)
    return None


def _constant_factor(node: Any) -> float | None:
    if (
        packet_of(node) not in (aten.mul, aten.div)
        or node.kwargs
        or dtype_of(node) != dtype_of(node.all_input_nodes[0])
    ):
        return None
    factor = node.args[1]
    if not isinstance(factor, (int, float)) or not factor or not math.isfinite(factor):
        return None
    return factor if packet_of(node) is aten.mul else 1 / factor


def _is_adjacent(placed: Placed, feature: int) -> bool:
    strides = placed.node.meta["val"].stride()
    return any(dim[-1:] == (feature,) and is_same(stride, 1) for dim, stride in zip(placed.dims, strides))
