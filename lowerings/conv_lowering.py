"""Lowers our convolution ops: picks between the portable form, the C++ loop and the Triton kernels."""

import math
from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._filter import Filter
from inductor_ext.codegen import target
from inductor_ext.codegen.arithmetic import compute_dtype
from inductor_ext.codegen.triton import conv_plan
from inductor_ext.codegen.triton.build_cost import ACCESS, BuildCost
from inductor_ext.codegen.triton.conv import Conv, WeightGradient
from inductor_ext.codegen.triton.conv_gemm import ImplicitGemm
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.lowerings import conv_choice, conv_loop, conv_portable, neighbours
from inductor_ext.lowerings.family import decide
from inductor_ext.lowerings.ir_helpers import Index, expression, inlined, stored

_NOT_TRITON = "the device's code generator is not Triton"
_ORDERS = {False: (0, 1, 2), True: (0, 2, 1)}


def convolution(
    x: ir.TensorBox,
    weight: ir.TensorBox,
    bias: ir.TensorBox | None,
    stride: int,
    left: int,
    dilation: int,
    length: sympy.Expr,
) -> ir.TensorBox:
    channels, group_inputs, taps = V.graph.sizevars.guard_int_seq(weight.get_size())
    groups = V.graph.sizevars.guard_int(x.get_size()[1]) // group_inputs
    conv = Filter(taps, stride, left, dilation, group_inputs, channels // groups)
    size = [x.get_size()[0], sympy.Integer(channels), sympy.sympify(length)]
    if (reason := conv_loop.reason(x, conv)) and not _is_channels_last(x):
        decide("C++ loop", reason)
        return conv_loop.convolution(x, weight, bias, size, conv)
    is_direct = conv_choice.why_not_gemm(conv, groups, x.get_dtype(), x.get_device_or_error()) is not None
    _compute_once(x, conv, is_direct)
    if not is_direct:
        weight.realize()
        if taps > conv_plan.SHORT_FILTER and _is_channels_last(x):
            x = stored(inlined(x), range(3))  # a gather for each tap costs more than one copy
    if not target.uses_triton(x.get_device_or_error()):
        decide("Inductor IR", _NOT_TRITON)
        return conv_portable.convolution(_inlined(x, weight, bias), size, conv, _is_channels_last(x))
    plan = _direct_plan(x, weight, conv, size) if is_direct else None
    sources, shape = _inlined(x, weight, bias), _forward_shape(x, conv, size)
    writes_last = shape.writes_channels_last
    if plan:
        decide("Triton tile kernel", f"each thread computes a run of outputs; {plan}")
        return launch(Conv(sources, size, conv, plan), size, _ORDERS[writes_last], [x.get_dtype()])[0]
    gemm = conv_plan.plan_gemm(shape)
    decide("Triton tile kernel", f"an implicit matrix product needs no transposes, and takes in its consumers; {gemm}")
    return launch(ImplicitGemm(sources, size, conv, gemm), size, _ORDERS[writes_last], [x.get_dtype()])[0]


def _direct_plan(x: ir.TensorBox, weight: ir.TensorBox, conv: Filter, size: Sequence[sympy.Expr]) -> conv_plan.ConvPlan:
    """If a fused producer would make the kernel slow to build, a long run is halved, or else the producer is stored."""
    plan, read = (
        conv_plan.plan_conv(_forward_shape(x, conv, size)),
        neighbours.read_cost(x, [1, 2] if conv.group_inputs > 1 else [2]),
    )
    if neighbours.operation_count(x) and not plan.cost(conv, read).is_affordable:
        if plan.run >= conv_plan.LONG_RUN and plan.with_half_the_run().cost(conv, read).is_affordable:
            plan = plan.with_half_the_run()
        else:
            x.realize()
            plan, read = conv_plan.plan_conv(_forward_shape(x, conv, size)), ACCESS
    neighbours.store_if_costly(weight, [1, 2], sum(plan.blocks(conv)) * conv.group_inputs, plan.cost(conv, read))
    return plan


def _inlined(*operands: ir.TensorBox | None) -> list[ir.Pointwise]:
    return [inlined(each) for each in operands if each is not None]


def _forward_shape(x: ir.TensorBox, conv: Filter, size: Sequence[sympy.Expr]) -> conv_plan.ConvShape:
    reads_last = _is_channels_last(x)
    writes_last = reads_last and not neighbours.leaves_with_unit_stride(V.graph.current_node, 2)
    return _shape(x, conv, size, reads_last, writes_last)


def _compute_once(x: ir.TensorBox, conv: Filter, is_direct: bool) -> None:
    """A fused producer runs again for each load of an element, which only a cheap one is worth."""
    rereads = conv.group_outputs * math.ceil(min(conv.taps, conv_plan.SHORT_FILTER) / conv.stride)
    if neighbours.operation_count(x) * rereads > (64 if is_direct else 0):
        x.realize()


def _is_channels_last(x: ir.TensorBox) -> bool:
    _, channel, position = neighbours.memory_strides(x)
    return 0 < channel < position or (position, channel) == (0, 1)


def _shape(
    x: ir.TensorBox, conv: Filter, size: Sequence[sympy.Expr], reads_last: bool, writes_last: bool
) -> conv_plan.ConvShape:
    batch, channels, length = (max(target.hint(extent), 1) for extent in size)
    return conv_plan.ConvShape(
        conv,
        batch,
        channels,
        length,
        reads_channels_last=reads_last,
        writes_channels_last=writes_last,
        aligned=neighbours.alignment(x.get_size(), neighbours.memory_strides(x)),
        output_aligned=neighbours.alignment([size[2]], [1]),
        itemsize=x.get_dtype().itemsize,
        multiprocessors=target.multiprocessors(x.get_device_or_error()),
    )


def weight_gradient(
    grad: ir.TensorBox, x: ir.TensorBox, group_inputs: int, taps: int, stride: int, left: int, dilation: int
) -> tuple[ir.TensorBox, ir.TensorBox]:
    batch, channels, length = grad.get_size()
    inputs, channels = V.graph.sizevars.guard_int_seq([x.get_size()[1], channels])
    conv = Filter(taps, stride, left, dilation, group_inputs, channels * group_inputs // inputs)
    size = [batch, sympy.Integer(channels * group_inputs), length]
    is_triton = target.uses_triton(x.get_device_or_error())
    has_kernel = is_triton and taps <= 2 * conv_plan.UNROLLED_TAPS

    def planned() -> conv_plan.ConvPlan:
        reads_last = _is_channels_last(x)
        return conv_plan.plan_weight_gradient(_shape(x, conv, size, reads_last, reads_last))

    if has_kernel:
        plan = planned()
        sums = (ACCESS + BuildCost(0, plan.run + 2)) * taps  # each is added to, and stored
        neighbours.store_if_costly(x, [2], plan.loads(conv), sums)
        rest = sums + neighbours.read_cost(x, [2]) * plan.loads(conv)
        neighbours.store_if_costly(grad, [2], plan.run // plan.chunk, rest)
    load_x, load_grad, dtype = x.make_loader(), grad.make_loader(), x.get_dtype()

    # Both get a channel for each pair of an output channel and an input of its group.
    def paired_input(index: Index) -> object:
        output, member = FloorDiv(index[1], group_inputs), ModularIndexing(index[1], 1, group_inputs)
        return load_x([index[0], conv.input_channel(output, member, channels), index[2]])

    sources = [
        expression(x, [*size[:2], x.get_size()[2]], paired_input, dtype),
        expression(x, size, lambda index: load_grad([index[0], FloorDiv(index[1], group_inputs), index[2]]), dtype),
    ]
    if not has_kernel:
        decide("Inductor IR", "a thread cannot hold a sum for each tap" if is_triton else _NOT_TRITON)
        of_taps, of_bias = conv_portable.weight_gradient(
            sources[0], sources[1], conv, not is_triton and _is_channels_last(x)
        )
    else:
        plan = planned()
        decide("Triton tile kernel", f"one pass over the input and the gradient serves every tap; {plan}")
        parts = [sympy.Integer(plan.parts), size[1], sympy.Integer(taps + 1)]
        (partial,) = launch(WeightGradient(sources, size, conv, plan), parts, range(3), [compute_dtype(dtype)])
        sums = stock.sum_(partial, 0)
        of_taps, of_bias = stock.slice_(sums, 1, 0, taps), stock.select(sums, 1, taps)
    of_weight = stock.view(of_taps, [channels, group_inputs, taps])
    of_bias = stock.select(stock.view(of_bias, [channels, group_inputs]), 1, 0)
    return _copied(of_weight, dtype), _copied(of_bias, dtype)


def _copied(view: ir.TensorBox, dtype: torch.dtype) -> ir.TensorBox:
    return stock.clone(stock.to_dtype(view, dtype))
