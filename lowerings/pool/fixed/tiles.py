"""Computes a fixed pool whose large windows tile the input, as an adaptive pool with even bins."""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.folds import Maximum, MaximumWithOffset
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPool, MaxPoolWithIndices
from inductor_ext.lowerings.common.ir_builders import Index, expression, realized, tensor
from inductor_ext.lowerings.pool import portable, triton
from inductor_ext.lowerings.pool.fixed.cases import Forward


def _as_adaptive(case: Forward) -> tuple[ir.Pointwise, dict[int, Axis]]:
    """Returns the part of the input that the windows cover, and its even bins along each trailing dimension."""
    size = list(case.x.get_size())
    for dim, window in case.windows.items():
        size[dim] = window.bins * window.widest
    axes = {dim: Axis(size[dim], case.result_size[dim]) for dim in range(min(case.windows), len(size))}
    return expression(case.x, size, case.sources[0].inner_fn, case.x.get_dtype()), axes


def pool(case: Forward) -> list[ir.TensorBox]:
    source, axes = _as_adaptive(case)
    kind = {Maximum: MaxPool, MaximumWithOffset: MaxPoolWithIndices}.get(type(case.fold), AvgPool)
    values, *indices = triton.pool([kind], case.x, source, list(axes.values()))[0]
    return [values, *(_as_offsets(case, each, axes) for each in indices)]


def reduction(case: Forward) -> list[ir.TensorBox]:
    source, axes = _as_adaptive(case)
    reduce = portable.maximum if isinstance(case.fold, Maximum) else portable.average
    return [realized(reduce(source, list(axes.values())))]


def _as_offsets(case: Forward, indices: ir.TensorBox, axes: dict[int, Axis]) -> ir.TensorBox:
    assert isinstance(case.fold, MaximumWithOffset)
    load, form = indices.make_loader(), case.fold.offsets

    def number(value: sympy.Expr) -> Any:
        return ops.index_expr(value, torch.int64)

    def element(index: Index) -> Any:
        rest, offset = load(index), number(sympy.S.Zero)
        for dim, axis in reversed(axes.items()):
            tap = ops.mod(rest, number(axis.widest))
            offset += tap * number(sympy.Integer(1 << form.shift(dim)))
            rest = ops.truncdiv(rest, number(axis.size))
        return ops.to_dtype(offset, form.dtype, src_dtype=torch.int64)

    return tensor(expression(indices, indices.get_size(), element, form.dtype))
