"""Plans and launches the tile kernels of conv1d and of its weight gradient."""

from dataclasses import replace

import sympy
from torch._inductor import ir
from torch._inductor import lowering as stock

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.common.windows.sliding import Sliding
from inductor_ext.codegen.triton.conv.gemm_kernel import ImplicitGemm
from inductor_ext.codegen.triton.conv.kernels import Conv, WeightGradient
from inductor_ext.codegen.triton.conv.plan import (
    LONG_RUN,
    SHORT_FILTER,
    ConvPlan,
    ConvShape,
    plan_conv,
    plan_gemm,
    plan_weight_gradient,
)
from inductor_ext.codegen.triton.conv.shifted import ShiftedConv
from inductor_ext.codegen.triton.tile.buffer import launch
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost
from inductor_ext.codegen.triton.tile.kernel import TileProgram
from inductor_ext.lowerings.common.ir_builders import inlined, stored
from inductor_ext.lowerings.common.layouts import alignment, freeze_layout, memory_order, memory_strides
from inductor_ext.lowerings.common.producers import operation_count, read_cost, store_if_costly, store_if_repeated
from inductor_ext.lowerings.conv.cases import Forward, WeightGradientCase, rereads
from inductor_ext.lowerings.depthwise import triton as depthwise
from inductor_ext.lowerings.depthwise.cases import Filtered


def direct_convolution(case: Forward) -> ir.TensorBox:
    store_if_repeated(case.x, rereads(case.conv))
    plan = _affordable_plan(case)
    program = ShiftedConv if plan.is_shifted else Conv
    return _launched(program(list(map(inlined, case.operands)), case.size, case.conv, plan), case)


def along_channels(case: Forward) -> ir.TensorBox:
    """Computes a depthwise filter with channels last, as the depthwise family does for images."""
    conv = case.conv
    window = Sliding(case.x.get_size()[2], case.size[2], conv.taps, conv.stride, conv.left, conv.dilation)
    return depthwise.filtered(Filtered(case.x, [window], int(case.size[1]), True, case.weight, case.bias))


def matrix_product(case: Forward) -> ir.TensorBox:
    if operation_count(case.x) > 0:  # Each tile of output channels would run the producer again.
        case.x.realize()
    case.weight.realize()
    freeze_layout(case.x)
    if case.conv.taps > SHORT_FILTER and case.is_channels_last:
        case = replace(case, x=stored(inlined(case.x), range(3)))  # One copy costs less than a gather for each tap.
    plan = plan_gemm(_forward_shape(case))
    return _launched(ImplicitGemm(list(map(inlined, case.operands)), case.size, case.conv, plan), case)


def weight_gradient(case: WeightGradientCase) -> tuple[ir.TensorBox, ...]:
    x, conv, taps = case.x, case.conv, case.conv.taps
    freeze_layout(x)
    plan = plan_weight_gradient(_shape(case, case.is_channels_last))
    sums = (ACCESS + BuildCost(0, plan.run + 2)) * taps  # The sum of each tap is added to, and stored.
    store_if_costly(x, [2], plan.loads(conv), sums)
    store_if_costly(case.grad, [2], plan.run // plan.chunk, sums + read_cost(x, [2]) * plan.loads(conv))
    sources = case.paired_sources()
    freeze_layout(x)  # If the input has just been stored, its new buffer decides the plan.
    plan = plan_weight_gradient(_shape(case, case.is_channels_last))
    parts = [sympy.Integer(plan.parts), case.size[1], sympy.Integer(taps + 1)]
    program = WeightGradient(sources, case.size, conv, plan)
    totals = stock.sum_(launch(program, parts, range(3), [compute_dtype(x.get_dtype())])[0], 0)
    return case.results(stock.slice_(totals, 1, 0, taps), stock.select(totals, 1, taps))


def _affordable_plan(case: Forward) -> ConvPlan:
    """If a fused producer would make the kernel slow to build, halves a long run of outputs or stores the producer."""
    x, conv = case.x, case.conv
    freeze_layout(x)
    plan, read = plan_conv(_forward_shape(case)), read_cost(x, [1, 2] if conv.group_inputs > 1 else [2])
    if operation_count(x) and not plan.cost(conv, read).is_affordable:
        if plan.run >= LONG_RUN and plan.with_half_the_run().cost(conv, read).is_affordable:
            plan = plan.with_half_the_run()
        else:
            x.realize()
            freeze_layout(x)
            plan, read = plan_conv(_forward_shape(case)), ACCESS
    store_if_costly(case.weight, [1, 2], sum(plan.blocks(conv)) * conv.group_inputs, plan.cost(conv, read))
    return plan


def _launched(program: TileProgram, case: Forward) -> ir.TensorBox:
    return launch(program, case.size, memory_order(3, case.writes_channels_last), [case.dtype])[0]


def _forward_shape(case: Forward) -> ConvShape:
    return _shape(case, case.writes_channels_last)


def _shape(case: Forward | WeightGradientCase, writes_channels_last: bool) -> ConvShape:
    x, (batch, channels, length) = case.x, (max(hint(extent), 1) for extent in case.size)
    return ConvShape(
        case.conv,
        batch,
        channels,
        length,
        reads_channels_last=case.is_channels_last,
        writes_channels_last=writes_channels_last,
        aligned=alignment(x.get_size(), memory_strides(x)),
        output_aligned=alignment([case.size[2]], [1]),
        can_shift=isinstance(case, Forward) and case.suits_shifted_rows,
        itemsize=x.get_dtype().itemsize,
        multiprocessors=multiprocessors_of(x),
    )
