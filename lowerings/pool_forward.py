"""Lowers the forward pools: picks between the portable form and the Triton kernel."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops

from inductor_ext._bins import Axis
from inductor_ext.codegen.triton import pool_plan, target
from inductor_ext.codegen.triton.pool import AvgPool, MaxPool, MaxPoolWithIndices, Pool
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.codegen.triton.tile_kernel import compute_dtype, unravel
from inductor_ext.lowerings import neighbours, pool_portable
from inductor_ext.lowerings.family import decide
from inductor_ext.lowerings.ir_helpers import Index, expression, inlined, is_computed, rounded, tensor

_SMALL_WINDOW = 16


def average(x: ir.TensorBox, bins: Sequence[sympy.Expr]) -> ir.TensorBox:
    axes = pooled_axes(x.get_size(), bins)
    if reason := _why_portable(x, axes, with_indices=False):
        decide("Inductor IR", reason)
        return _realized(pool_portable.average(inlined(x), axes))
    return _tiled(AvgPool, x, inlined(x), axes)[0]


def maximum(x: ir.TensorBox, bins: Sequence[sympy.Expr]) -> tuple[ir.TensorBox, ir.TensorBox | None]:
    axes = pooled_axes(x.get_size(), bins)
    with_indices = any(user.target is not operator.getitem or user.args[1] == 1 for user in V.graph.current_node.users)
    source = _as_stored(x) if with_indices else inlined(x)
    if reason := _why_portable(x, axes, with_indices):
        decide("Inductor IR", reason)
        values = _realized(pool_portable.maximum(source, axes))
        return values, _realized(pool_portable.maximum_indices(source, axes)) if with_indices else None
    results = _tiled(MaxPoolWithIndices if with_indices else MaxPool, x, source, axes)
    return results[0], results[1] if with_indices else None


def pooled_axes(size: Sequence[sympy.Expr], bins: Sequence[sympy.Expr]) -> list[Axis]:
    simplify = V.graph.sizevars.simplify
    return [Axis(simplify(extent), simplify(sympy.sympify(count))) for extent, count in zip(size[-len(bins) :], bins)]


def overflows_int32(axes: Sequence[Axis]) -> bool:
    """Inductor's own Triton kernels use int32 for constants whenever the tensors are small enough."""
    return any(axis.is_static and axis.largest_product >= 2**31 for axis in axes)


def _why_portable(x: ir.TensorBox, axes: Sequence[Axis], with_indices: bool) -> str | None:
    if not target.uses_triton(x.get_device_or_error()):
        return "the device's code generator is not Triton"
    if with_indices or overflows_int32(axes):
        return None
    window = sympy_product([axis.widest for axis in axes])
    if all(axis.is_static for axis in axes) and window <= _SMALL_WINDOW:
        return f"a window of {window} elements takes one thread"
    shared = len(V.graph.current_node.args[0].users) > 1
    if all(axis.bins == 1 for axis in axes) and shared and is_computed(x):
        return "as a plain reduction it can share a kernel with the other users of its input"
    return None


def _realized(result: ir.TensorBox) -> ir.TensorBox:
    result.realize()  # or a consumer that broadcasts would redo the whole window for each of its elements
    return result


def _as_stored(x: ir.TensorBox) -> ir.Pointwise:
    """``x`` with fused producers rounded as eager rounds them, so that values which tie there tie here."""
    dtype, load = x.get_dtype(), x.make_loader()
    wide = compute_dtype(dtype)
    if dtype == wide or not is_computed(x):
        return inlined(x)
    return expression(x, x.get_size(), lambda index: rounded(load(index), wide, dtype, dtype), dtype)


def _tiled(kernel: type[Pool], x: ir.TensorBox, source: ir.Pointwise, axes: Sequence[Axis]) -> list[ir.TensorBox]:
    strides = neighbours.memory_strides(x)
    source, axes = _with_global_axes_merged(source, axes, strides)
    batch_rank = len(strides) - len(axes)
    order = neighbours.slowest_first(strides)
    size = [*source.get_size()[:batch_rank], *(axis.bins for axis in axes)]
    pooled = [dim for dim in order if dim >= batch_rank and axes[dim - batch_rank].widest != 1]
    lane_dim = pooled[-1] if pooled else len(size) - 1
    shape = pool_plan.PoolShape(
        axes=axes,
        lane_axis=lane_dim - batch_rank,
        outputs=target.hint(sympy_product(size)),
        run=max(strides[lane_dim], 1),
        aligned=neighbours.alignment(source.get_size(), strides),
        itemsize=x.get_dtype().itemsize,
        with_indices=kernel is MaxPoolWithIndices,
        multiprocessors=target.multiprocessors(x.get_device_or_error()),
    )
    plan = pool_plan.plan_pool(shape)
    decide("Triton tile kernel", f"bins are worked out once per window; {plan}")
    program = kernel(source, axes, shape.lane_axis, order, plan)
    index_dtypes = [torch.int64] * shape.with_indices
    if plan.parts == 1:
        return launch(program, size, neighbours.result_order(order), [x.get_dtype(), *index_dtypes])
    part_order = [0, *(dim + 1 for dim in order)]
    parts = launch(program, [sympy.Integer(plan.parts), *size], part_order, [compute_dtype(x.get_dtype()), *index_dtypes])
    combined = stock.sum_(parts[0], 0) if kernel is AvgPool else stock.reduce_amax(parts[0], 0)
    return [stock.to_dtype(combined, x.get_dtype()), *(_winning_indices(parts[0], each) for each in parts[1:])]


def _with_global_axes_merged(
    source: ir.Pointwise, axes: Sequence[Axis], strides: list[int]
) -> tuple[ir.Pointwise, Sequence[Axis]]:
    """Folds the trailing axes that have one bin, and follow each other in memory, into the last. Updates ``strides``."""
    size, count, span = source.get_size(), 0, 0
    for axis, stride in zip(reversed(axes), reversed(strides)):
        if axis.bins != 1 or (axis.size != 1 and span not in (0, stride)):
            break
        count, span = count + 1, span if axis.size == 1 else stride * target.hint(axis.size)
    if count < 2:
        return source, axes
    merged = [sympy.S.One] * (count - 1) + [sympy_product(size[-count:])]
    strides[-count:] = [0] * (count - 1) + [min(filter(None, strides[-count:]), default=0)]

    def load(index: Index) -> Any:
        return source.inner_fn([*index[:-count], *unravel(index[-1], size[-count:], range(count))])

    flattened = expression(source, [*size[:-count], *merged], load, source.dtype)
    return flattened, [*axes[:-count], *(Axis(extent, sympy.S.One) for extent in merged)]


def _winning_indices(values: ir.TensorBox, indices: ir.TensorBox) -> ir.TensorBox:
    parts, *size = values.get_size()
    load_value, load_index = values.make_loader(), indices.make_loader()
    chosen = pool_portable.winner(values, size, parts, lambda index, inner: load_value([*inner, *index]))

    def pick(index: Index) -> Any:
        return load_index([ops.indirect_indexing(chosen(index), parts, check=False, wrap_neg=False), *index])

    return tensor(expression(values, size, pick, torch.int64))
