"""The int64 indices of a fixed max pool in Inductor IR: from its offsets, and as the operand of its gradient."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import ravel
from inductor_ext.codegen.common.folds import OffsetFormat
from inductor_ext.codegen.common.windows.protocol import all_hold
from inductor_ext.codegen.common.windows.sliding import Sliding
from inductor_ext.lowerings.common.ir_builders import Index, expression, reduce, tensor
from inductor_ext.lowerings.pool import cpp
from inductor_ext.lowerings.pool.fixed.cases import MaxGradient


def from_offsets(offsets: ir.TensorBox, windows: Mapping[int, Sliding], form: OffsetFormat) -> ir.TensorBox:
    load, plane = offsets.make_loader(), [window.size for window in windows.values()]
    strides = ir.FlexibleLayout.contiguous_strides(plane)

    def element(index: Index) -> Any:
        offset = ops.to_dtype(load(index), torch.int32, src_dtype=offsets.get_dtype())
        total = _int64(ravel([window.position(index[dim], 0) for dim, window in windows.items()], plane))
        for (dim, window), stride in zip(windows.items(), strides):
            field = ops.bitwise_right_shift(offset, ops.constant(form.shift(dim), torch.int32))
            number = ops.bitwise_and(field, ops.constant((1 << form.bits(dim)) - 1, torch.int32))
            total += ops.to_dtype(number, torch.int64, src_dtype=torch.int32) * _int64(stride * window.dilation)
        return total

    return tensor(expression(offsets, offsets.get_size(), element, torch.int64))


def scattered(case: MaxGradient) -> list[ir.TensorBox]:
    indices = case.winners if case.has_foreign_indices else from_offsets(case.winners, case.pool, case.offsets)
    return [cpp.fixed_max_gradient(case.x, indices, case.plane, overlaps=case.taps > 1)]


def gathered(case: MaxGradient) -> list[ir.TensorBox]:
    """Sums over all the windows that cover each element, since arbitrary indices cannot be followed axis by axis."""
    grad, rank, dtype = case.x, len(case.pool), case.x.get_dtype()
    covering, wide = [window.transposed() for window in case.pool.values()], compute_dtype(dtype)
    plane, load, load_index = case.plane, grad.make_loader(), case.winners.make_loader()

    def term(index: Index, inner: Index) -> Any:
        taps = [window.tap(*map(sympy.sympify, at)) for window, *at in zip(covering, index[-rank:], inner)]
        output = [*index[:-rank], *(tap.position for tap in taps)]

        def share() -> Any:
            has_won = ops.eq(load_index(output), _int64(ravel(index[-rank:], plane)))
            return ops.where(has_won, ops.to_dtype(load(output), wide, src_dtype=dtype), ops.constant(0, wide))

        return ops.masked(all_hold(tap.inside for tap in taps), share, 0.0)

    size = [*grad.get_size()[:-rank], *plane]
    return [stock.to_dtype(reduce(grad, "sum", wide, size, [window.widest for window in covering], term), dtype)]


def _int64(value: sympy.Expr) -> Any:
    return ops.index_expr(sympy.sympify(value), torch.int64)
