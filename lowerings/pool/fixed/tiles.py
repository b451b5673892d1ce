"""Computes a fixed pool whose large windows tile the input, with the kernel of the adaptive pools."""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.folds import Maximum, MaximumWithOffset
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPool, MaxPoolWithIndices
from inductor_ext.lowerings.common.ir_builders import Index, expression, tensor
from inductor_ext.lowerings.pool import triton
from inductor_ext.lowerings.pool.fixed.cases import Forward


def pool(case: Forward) -> list[ir.TensorBox]:
    size, first = list(case.x.get_size()), min(case.windows)
    for dim, window in case.windows.items():
        size[dim] = window.bins * window.widest
    axes = list(map(Axis, size[first:], case.result_size[first:]))
    triton.store_costly_producer(case.x, axes)
    source = expression(case.x, size, case.sources[0].inner_fn, case.x.get_dtype())
    kind = {Maximum: MaxPool, MaximumWithOffset: MaxPoolWithIndices}.get(type(case.fold), AvgPool)
    values, *indices = triton.pool([kind], case.x, source, axes)[0]
    return [values, *(_as_offsets(case, each, dict(enumerate(axes, first))) for each in indices)]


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
