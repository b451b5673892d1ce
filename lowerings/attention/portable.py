"""The parts of attention that need no matrix product, as Inductor IR."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.formula import scaled
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.common.ir_builders import Index, realized


def pointwise(case: KernelCase) -> list[ir.TensorBox]:
    (result,) = case.work.results

    def element(index: Index) -> Any:
        value = case.evaluation(result.dims, index)(scaled(result.term, result.scale))
        return ops.to_dtype(value, result.dtype, src_dtype=torch.float32)

    return [ir.Pointwise.create(device=case.device, dtype=result.dtype, inner_fn=element, ranges=case.shape(result))]


def spans(*args: Any) -> list[ir.TensorBox]:
    """Gives the three tensors of ``Spans``. The work's keys are the axes that will be walked."""
    case = KernelCase.of(*args)
    (hidden, _, unchanged), walked, kind = case.work.results, case.work.keys, torch.int32
    length = case.extent(walked)
    # A mask of padding is the same for all queries, so one of them stands for all.
    is_uniform = (hidden.term.axes | unchanged.term.axes).isdisjoint(walked)
    stride = length if is_uniform else 1

    def terms(index: Index, inner: Index) -> list[Any]:
        value = case.evaluation([*hidden.dims, walked], [*index, *inner])
        start, end, whole, count, zero = (ops.index_expr(each, kind) for each in (inner[0], inner[0] + stride, length, inner[0] * 0 + stride, inner[0] * 0))
        hides = value(hidden.term)
        return [ops.where(hides, whole, start), ops.where(hides, zero, end), ops.where(value(unchanged.term), count, zero)]

    def reduced(number: int, reduction: Any) -> ir.TensorBox:
        size, over = case.shape(hidden), [length / stride]
        return realized(ir.Reduction.create(case.device, kind, kind, lambda *at: terms(*at)[number], size, over, reduction))

    return [reduced(*each) for each in enumerate(("min", "max", "sum"))]
