"""Who computes a depthwise filter and its gradients, and why."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.windows.sliding import Sliding
from inductor_ext.codegen.triton.conv.plan import MATRIX_SIDE
from inductor_ext.codegen.triton.depthwise.plan import MOST_OUTPUTS
from inductor_ext.lowerings.common.convolutions import NOT_COVERED, TYPES_DIFFER
from inductor_ext.lowerings.common.routes import Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.depthwise import portable, triton
from inductor_ext.lowerings.depthwise.cases import Filtered, TracedFilter, WeightGradientCase

ROUTES = RouteTable(
    {
        TracedFilter: [
            *NOT_COVERED,
            TYPES_DIFFER,
            Route(Choice.STOCK, "eager rejects these arguments, and says why", when=lambda case: not case.is_valid),
            Route(
                Choice.STOCK,
                "without Triton, SYCL or Vulkan, the vendor library is faster than generated loops",
                when=lambda case: not (case.target.has_tile_kernels or case.target.uses_our_generator),
            ),
            Route(
                Choice.STOCK,
                "with one input channel and {case.multiplier} filters, it is a dense stem that can use matrix units",
                when=lambda case: case.groups == 1 and case.multiplier >= MATRIX_SIDE,
            ),
        ],
        Filtered: [
            without_tile_kernels(portable.filtered),
            Route(
                Choice.INDUCTOR_IR,
                "with so large a stride, the gradient's pattern of taps is too large for the registers of a thread",
                when=lambda case: case.phases > MOST_OUTPUTS,
                lower=portable.filtered,
            ),
            Route(
                Choice.TILE_KERNEL,
                "each thread loads a patch of inputs once, and computes many outputs from it",
                lower=triton.filtered,
            ),
        ],
        WeightGradientCase: [
            without_tile_kernels(portable.weight_gradient),
            Route(
                Choice.TILE_KERNEL,
                "each thread keeps a sum for every tap in its registers",
                lower=triton.weight_gradient,
            ),
        ],
    }
)


def _windows(inputs: Sequence[Any], outputs: Sequence[Any], taps: Sequence[Any], *geometry: Any) -> list[Sliding]:
    """Returns the forward's window for each axis. ``geometry`` holds the strides, the paddings and the dilations."""
    sizes = V.graph.sizevars
    axes = zip(inputs, outputs, sizes.guard_int_seq(taps), *geometry, strict=True)
    return [
        Sliding(*(sizes.simplify(sympy.sympify(each)) for each in (size, bins)), *rest) for size, bins, *rest in axes
    ]


def lower_forward(x: ir.TensorBox, weight: ir.TensorBox, bias: ir.TensorBox | None, plane: Any, *rest: Any) -> Any:
    *geometry, channels_last = rest
    windows = _windows(x.get_size()[2:], plane, weight.get_size()[2:], *geometry)
    channels = V.graph.sizevars.guard_int(weight.get_size()[0])
    return ROUTES.lower(Filtered(x, windows, channels, channels_last, weight, bias))


def lower_input_gradient(grad: ir.TensorBox, weight: ir.TensorBox, channels: int, plane: Any, *rest: Any) -> Any:
    *geometry, channels_last = rest
    windows = _windows(plane, grad.get_size()[2:], weight.get_size()[2:], *geometry)
    return ROUTES.lower(Filtered(grad, [window.transposed() for window in windows], channels, channels_last, weight))


def lower_weight_gradient(grad: ir.TensorBox, x: ir.TensorBox, taps: Sequence[int], *rest: Any) -> Any:
    *geometry, channels_last = rest
    windows = _windows(x.get_size()[2:], grad.get_size()[2:], taps, *geometry)
    channels = V.graph.sizevars.guard_int(grad.get_size()[1])
    return ROUTES.lower(WeightGradientCase(x, windows, channels, channels_last, grad))
