"""Plans and launches the tile kernels of safe softmax."""

from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.triton.softmax.kernels import NormalisedParts, PartStatistics, Rows, Softmax
from inductor_ext.codegen.triton.softmax.plan import SoftmaxShape, plan_softmax
from inductor_ext.codegen.triton.tile.buffer import launch
from inductor_ext.lowerings.common.ir_builders import inlined
from inductor_ext.lowerings.common.layouts import alignment, freeze_layout, memory_strides, result_order, slowest_first
from inductor_ext.lowerings.common.producers import operations, store_if_costly
from inductor_ext.lowerings.softmax.cases import SoftmaxCase

_MOST_READS = 16  # No plan spells out more reads of the scores than this.


def softmax(case: SoftmaxCase) -> ir.TensorBox:
    x, dim, dtype = case.x, case.dim, case.dtype
    store_if_costly(x, [dim], _MOST_READS)
    scores = case.scores(inlined(x), is_fused=bool(operations(x)))
    freeze_layout(x)
    size, strides = x.get_size(), memory_strides(x)
    shape = SoftmaxShape(
        rows=max(hint(sympy_product([*size[:dim], *size[dim + 1 :]])), 1),
        length=max(hint(size[dim]), 1),
        is_static=size[dim].is_number,
        run=max(strides[dim], 1),
        aligned=alignment(size, strides),
        itemsize=min(max(x.get_dtype().itemsize, 2), dtype.itemsize),
        multiprocessors=multiprocessors_of(x),
    )
    plan, order = plan_softmax(shape), slowest_first(strides)
    rows = Rows(scores, dim, order, case.cast_may_overflow)
    if plan.parts == 1:
        return launch(Softmax(rows, plan), size, result_order(order), [dtype])[0]
    statistics = PartStatistics(rows, plan)
    partial = launch(statistics, statistics.work, order, [scores.dtype] * 2)
    return launch(NormalisedParts(rows, plan, *map(inlined, partial)), size, result_order(order), [dtype])[0]
