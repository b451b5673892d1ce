"""Plans and launches the tile kernel of a pool, and combines the parts of windows that were split."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import hint, unravel
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import MaxPool, MaxPoolWithIndices, Pool
from inductor_ext.codegen.triton.pool.plan import UNROLL, PoolShape, plan_pool
from inductor_ext.codegen.triton.pool.shared_kernels import PieceSums, Together, pieces
from inductor_ext.codegen.triton.tile.buffer import launch
from inductor_ext.lowerings.common.ir_builders import Index, expression
from inductor_ext.lowerings.common.layouts import alignment, freeze_layout, memory_strides, result_order, slowest_first
from inductor_ext.lowerings.common.producers import store_if_costly
from inductor_ext.lowerings.common.winners import winner


def pool(
    kinds: Sequence[type[Pool]], x: ir.TensorBox, source: ir.Pointwise, axes: Sequence[Axis]
) -> list[list[ir.TensorBox]]:
    """Returns the results of each of ``kinds`` from one pass over ``source``, which is computed from ``x``."""
    freeze_layout(x)
    strides = memory_strides(x)
    if not kinds[0].reads_window:
        source, axes, strides = _with_global_axes_merged(source, axes, strides)
    batch_rank = len(strides) - len(axes)
    order = slowest_first(strides)
    size = [*x.get_size()[:batch_rank], *(axis.bins for axis in axes)]
    pooled = [dim for dim in order if dim >= batch_rank and axes[dim - batch_rank].widest != 1]
    lane_dim = pooled[-1] if pooled else len(size) - 1
    shape = PoolShape(
        axes=axes,
        lane_axis=lane_dim - batch_rank,
        outputs=hint(sympy_product(size)),
        run=max(strides[lane_dim], 1),
        aligned=alignment(source.get_size(), strides),
        itemsize=x.get_dtype().itemsize,
        with_indices=MaxPoolWithIndices in kinds,
        results=sum(len(_result_dtypes(kind, axes, x.get_dtype())) for kind in kinds),
        multiprocessors=multiprocessors_of(x),
    )
    plan = plan_pool(shape)
    arguments = source, axes, shape.lane_axis, order, plan
    members = [kind(*arguments) for kind in kinds]
    program = Together(members, *arguments) if len(members) > 1 else members[0]
    dtype = x.get_dtype()
    dtypes = [_result_dtypes(kind, axes, dtype if plan.parts == 1 else compute_dtype(dtype)) for kind in kinds]
    if plan.parts == 1:
        layout = size, result_order(order)
    else:
        layout = [sympy.Integer(plan.parts), *size], [0, *(dim + 1 for dim in order)]
    outputs = iter(launch(program, *layout, list(itertools.chain(*dtypes))))
    results = [[next(outputs) for _ in each] for each in dtypes]
    return results if plan.parts == 1 else [_combined(kind, dtype, *each) for kind, each in zip(kinds, results)]


def store_costly_producer(x: ir.TensorBox, axes: Sequence[Axis]) -> None:
    """Stores ``x`` if its producer would make the kernel slow to build. Each unrolled step repeats the producer."""
    window = hint(sympy_product([axis.widest for axis in axes]))
    store_if_costly(x, range(-len(axes), 0), min(window, UNROLL))


def _result_dtypes(kind: type[Pool], axes: Sequence[Axis], dtype: torch.dtype) -> list[torch.dtype]:
    if kind is PieceSums:
        return [dtype, *(compute_dtype(dtype) for _ in pieces(axes))]
    return [dtype, torch.int64] if kind is MaxPoolWithIndices else [dtype]


def _combined(kind: type[Pool], dtype: torch.dtype, values: ir.TensorBox, *others: ir.TensorBox) -> list[ir.TensorBox]:
    if issubclass(kind, MaxPool):
        top, *indices = _winning_part(values, *others) if others else [stock.reduce_amax(values, 0)]
        return [stock.to_dtype(top, dtype), *indices]
    return [stock.to_dtype(stock.sum_(values, 0), dtype), *(stock.sum_(each, 0) for each in others)]


def _with_global_axes_merged(
    source: ir.Pointwise, axes: Sequence[Axis], strides: list[int]
) -> tuple[ir.Pointwise, Sequence[Axis], list[int]]:
    """Merges the trailing axes that have one bin, and follow each other in memory, into the last axis."""
    size, count, span = source.get_size(), 0, 0
    for axis, stride in zip(reversed(axes), reversed(strides)):
        if axis.bins != 1 or (axis.size != 1 and span not in (0, stride)):
            break
        count, span = count + 1, span if axis.size == 1 else stride * hint(axis.size)
    if count < 2:
        return source, axes, strides
    merged = [sympy.S.One] * (count - 1) + [sympy_product(size[-count:])]

    def load(index: Index) -> Any:
        return source.inner_fn([*index[:-count], *unravel(index[-1], size[-count:], range(count))])

    return (
        expression(source, [*size[:-count], *merged], load, source.dtype),
        [*axes[:-count], *(Axis(extent, sympy.S.One) for extent in merged)],
        [*strides[:-count], *[0] * (count - 1), min(filter(None, strides[-count:]), default=0)],
    )


def _winning_part(values: ir.TensorBox, indices: ir.TensorBox) -> tuple[ir.TensorBox, ir.TensorBox]:
    parts, *size = values.get_size()

    def of_part(tensor: ir.TensorBox) -> Callable[[Index, Index], Any]:
        return lambda index, inner: tensor.make_loader()([*inner, *index])

    return winner(values, size, [parts], of_part(values), of_part(indices), torch.int64)
