"""Recognises the means and maxima that are global pools, however the user wrote them."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils._pytree import tree_leaves

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.lowerings.common.family import Call
from inductor_ext.lowerings.common.graph_edits import call_beside, erase_unused
from inductor_ext.lowerings.common.graph_queries import is_pointwise, is_reduction, readers

aten = torch.ops.aten

_REDUCTIONS = (aten.mean.dim, aten.amax.default)
_RESHAPES = (aten.reshape.default, aten.view.default)


class _Plane(NamedTuple):
    x: fx.Node
    dims: list[int]  # These are the reduced axes of ``x``, in ascending order.
    result_axes: list[int]  # For each axis of the result, this holds the axis of ``x`` that it comes from.


def recognise(average: OpOverload, maximum: OpOverload, node: fx.Node) -> Call | None:
    if (plane := _plane(node)) is None:
        return None
    op = average if node.target is aten.mean.dim else maximum
    if reason := _why_stock(node, plane.x):
        decisions.record(op, plane.x.meta["val"], Choice.STOCK, reason, node)
        return None
    return Call(op, (plane.x, [1] * len(plane.dims)), functools.partial(_rewrite, node, op, plane))


def _plane(node: fx.Node) -> _Plane | None:
    """Returns the image or volume that ``node`` reduces: the last two or three axes, or those before the channels."""
    if (found := _reduced(node)) is None or any(_continues(user, node) for user in node.users):
        return None
    value = found.x.meta["val"]
    if value.dtype not in FLOAT_DTYPES or any(guard_or_false(size == 0) for size in value.shape):
        return None
    rank, count = value.dim(), len(found.dims)
    is_planar = rank - count in (1, 2) and found.dims == list(range(rank - count, rank))
    is_channels_last = found.dims == list(range(1, rank - 1))
    return found if count in (2, 3) and (is_planar or is_channels_last) else None


def _reduced(node: Any) -> _Plane | None:
    """Returns the axes that ``node`` reduces, looking through a flatten and an earlier reduction of the same kind."""
    if node.target not in _REDUCTIONS or len(node.args) < 2 or not node.args[1]:
        return None
    x = node.args[0]
    rank = x.meta["val"].dim()
    if not rank or node.meta["val"].dtype != x.meta["val"].dtype:
        return None
    dims = sorted(dim % rank for dim in node.args[1])
    kept = [dim for dim in range(rank) if dim not in dims or node.meta["val"].dim() == rank]
    if len(dims) == 1 and _continues(node, x) and (first := _reduced(x)):
        axes = first.result_axes
        return _Plane(first.x, sorted({*first.dims, axes[dims[0]]}), [axes[dim] for dim in kept])
    if (rank, dims) == (3, [2]) and x.target in _RESHAPES and (image := x.args[0].meta["val"]).dim() > 3:
        is_flattened = all(statically_known_true(a == b) for a, b in zip(image.shape[:2], x.meta["val"].shape))
        return _Plane(x.args[0], list(range(2, image.dim())), kept) if is_flattened else None
    return _Plane(x, dims, kept)


def _continues(second: Any, first: Any) -> bool:
    """Whether ``second`` reduces one more axis of ``first``, as in ``x.mean(3).mean(2)``."""
    is_same_op = second.target is first.target and len(first.users) == 1
    return is_same_op and all(len(each.args) > 1 and len(each.args[1] or ()) == 1 for each in (first, second))


def _why_stock(node: fx.Node, x: fx.Node) -> str | None:
    """Returns the reason to leave ``node`` a plain reduction, which can share its pass over ``x`` as a pool cannot."""
    if not _has_size_of(node, x) and any(_has_size_of(each, x) for each in _linked(node, _pointwise_readers)):
        return "as a plain reduction it shares a kernel with the op that broadcasts it over its input"

    def same_sized(source: fx.Node) -> list[fx.Node]:
        operands = source.all_input_nodes if is_pointwise(source) else []
        return [each for each in (*operands, *_pointwise_readers(source)) if _has_size_of(each, x)]

    for source in _linked(x, same_sized):
        for reader in filter(is_reduction, readers(source)):
            is_pool_of_x = reader.target in _REDUCTIONS and source is x
            if not is_pool_of_x and _has_size_of(reader, node):
                return "as a plain reduction it shares a kernel with another reduction of the same data"
    return None


def _linked(start: fx.Node, links: Callable[[fx.Node], Iterable[fx.Node]]) -> Iterator[fx.Node]:
    pending, seen = [start], {start}
    while pending:
        yield (node := pending.pop())
        pending += (fresh := [each for each in links(node) if each not in seen])
        seen.update(fresh)


def _pointwise_readers(node: fx.Node) -> Iterator[fx.Node]:
    return filter(is_pointwise, readers(node))


def _has_size_of(node: fx.Node, other: fx.Node) -> bool:
    value = tree_leaves(node.meta["val"])[0]
    return isinstance(value, torch.Tensor) and statically_known_true(value.numel() == other.meta["val"].numel())


def _rewrite(node: fx.Node, op: OpOverload, plane: _Plane) -> None:
    x, rank = plane.x, plane.x.meta["val"].dim()
    if plane.dims[-1] != rank - 1:
        x = call_beside(node, aten.permute.default, x, [0, rank - 1, *plane.dims])
    pooled = call_beside(node, op, x, [1] * len(plane.dims))
    if node.target is aten.amax.default:
        pooled = call_beside(node, operator.getitem, pooled, 0)
    # The pool's result differs from the reduction's only in axes of size one.
    shape = [_size(node, size, x) for size in node.meta["val"].shape]
    orphans = node.all_input_nodes
    node.target, node.args, node.kwargs = aten.reshape.default, (pooled, shape), {}
    erase_unused(orphans)


def _size(before: fx.Node, size: torch.SymInt | int, x: fx.Node) -> fx.Node | int:
    """Returns a graph argument for ``size``, which is a number or one of the first two sizes of ``x``."""
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    dim = 0 if statically_known_true(size == x.meta["val"].shape[0]) else 1
    return call_beside(before, aten.sym_size.int, x, dim)
