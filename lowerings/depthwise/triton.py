"""Prepares the operands of the depthwise tile kernels, and launches them."""

import functools
import math
from dataclasses import replace

from torch._inductor import ir

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.triton.depthwise.gradient_kernels import SumOfParts, WeightGradient
from inductor_ext.codegen.triton.depthwise.kernel import Filtering
from inductor_ext.codegen.triton.depthwise.plan import Planner, plan_filter, plan_weight_gradient
from inductor_ext.codegen.triton.depthwise.shape import DepthwisePlan, DepthwiseShape
from inductor_ext.codegen.triton.tile.buffer import Output, launch
from inductor_ext.codegen.triton.tile.build_cost import BuildCost
from inductor_ext.codegen.triton.window.cost import copy_microseconds
from inductor_ext.lowerings.common.ir_builders import expression, inlined, stored, widened
from inductor_ext.lowerings.common.layouts import (
    alignment,
    freeze_layout,
    is_channels_last,
    memory_order,
    memory_strides,
    vector_length,
)
from inductor_ext.lowerings.common.producers import cost_of_each_element, operation_count
from inductor_ext.lowerings.depthwise.cases import Filtered, WeightGradientCase

Case = Filtered | WeightGradientCase


def filtered(case: Filtered) -> ir.TensorBox:
    x, shape, plan = _planned(case, plan_filter)
    weight = inlined(case.weight)
    if plan.transposes_weights:
        wide = expression(weight, weight.get_size(), functools.partial(widened, weight), compute_dtype(x.dtype))
        weight = inlined(stored(wide, [*range(1, len(case.size)), 0]))
    elif operation_count(case.weight):  # Every thread would compute the weights again.
        weight = inlined(stored(weight, range(len(case.size))))
    sources = [x, weight, *([] if case.bias is None else [inlined(case.bias)])]
    program = Filtering("depthwise input gradient" if case.is_gradient else "depthwise", sources, shape, plan)
    return launch(program, case.size, shape.order, [x.dtype])[0]


def weight_gradient(case: WeightGradientCase) -> tuple[ir.TensorBox, ...]:
    x, shape, plan = _planned(case, plan_weight_gradient)
    grad = inlined(case.grad)
    is_across = _has_channels_last(case.grad, shape.channels_last) != shape.channels_last
    if is_across or (plan.looped and operation_count(case.grad)):
        # Otherwise the threads would load far-apart elements, or each turn of the taps would compute them again.
        grad = inlined(stored(grad, shape.order))
    program, wide = WeightGradient("depthwise weight gradient", [x, grad], shape, plan), compute_dtype(x.dtype)
    (parts,) = launch(program, program.result_size, range(len(program.result_size)), [wide])
    size, of_bias = case.weight_size, Output(case.weight_size[:1], [0], x.dtype)
    return tuple(launch(SumOfParts(inlined(parts), program.written_taps), size, range(len(size)), [x.dtype], [of_bias]))


def _planned(case: Case, planner: Planner) -> tuple[ir.Pointwise, DepthwiseShape, DepthwisePlan]:
    """Returns the input, a description of the kernel, and its plan.

    A computed input is stored first, if that takes less time than computing it again in each thread that reads it.
    """
    x, shape = inlined(case.x), _shape(case)
    plan, fused = planner(shape)
    if operation_count(case.x):
        aligned = alignment([x.get_size()[shape.order[-1]]], [1])
        plain = replace(shape, producer=BuildCost(1), aligned=aligned)
        other, apart = planner(plain)
        moved = 2 * math.prod(map(hint, x.get_size())) * shape.itemsize
        if apart + copy_microseconds(moved, shape.multiprocessors) < fused:
            return inlined(stored(x, shape.order)), plain, other
    return x, shape, plan


def _shape(case: Case) -> DepthwiseShape:
    x, rank = case.x, len(case.windows)
    order = memory_order(rank + 2, _has_channels_last(x, case.is_traced_channels_last))
    return DepthwiseShape(
        batch=case.size[0],
        channels=case.channels,
        windows=case.windows,
        group_inputs=case.group_inputs,
        group_outputs=case.group_outputs,
        order=order,
        aligned=vector_length(x, order[-1]),
        itemsize=x.get_dtype().itemsize,
        producer=cost_of_each_element(x, range(2, rank + 2)),
        multiprocessors=multiprocessors_of(x),
    )


def _has_channels_last(x: ir.IRNode, if_unclear: bool) -> bool:
    """Whether ``x`` has its channels last. That is unclear if it is broadcast, as the gradient of a sum is."""
    freeze_layout(x)
    if not any(memory_strides(x)[2:]):
        return if_unclear
    return is_channels_last(x, len(x.get_size()) - 2, allow_gaps=True)
