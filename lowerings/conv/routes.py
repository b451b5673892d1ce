"""Who computes a conv1d and its gradients, and why."""

from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.target import VECTOR_BYTES
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv.plan import MATRIX_SIDE, UNROLLED_TAPS
from inductor_ext.lowerings.common.convolutions import NOT_COVERED, TYPES_DIFFER
from inductor_ext.lowerings.common.layouts import freeze_layout
from inductor_ext.lowerings.common.routes import Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.conv import cpp, portable, triton
from inductor_ext.lowerings.conv.cases import (
    Forward,
    TracedBackward,
    TracedForward,
    WeightGradientCase,
    is_narrow,
    needs_padded_copy,
)

# With more products for each output, the library's faster loop makes up for its transposes. The limit is higher if the
# input channels are too few for the library's tiles, or do not fill its vectors.
_MOST_GEMM_TERMS, _MOST_GEMM_TERMS_IF_NARROW = 128, 256
# The library takes many times as long as our matrix product on a grouped filter with this many taps and more than this
# many inputs in a group, such as the positional embedding of wav2vec2.
_LONG_GROUPED_FILTER, _NARROW_GROUP = 128, 32
_HALVES_IN_A_VECTOR = VECTOR_BYTES // 2
_MOST_SUMMED_TAPS = 2 * UNROLLED_TAPS  # A thread of the weight gradient's kernel keeps one sum for each tap.

Condition = Callable[[Any], object]

# Our implicit matrix product takes a convolution unless one of these holds.
_AGAINST_GEMM: dict[str, Condition] = {
    "we have a matrix product only for Triton": lambda case: not case.target.has_tile_kernels,
    "Triton has no matrix instructions for this GPU": lambda case: not case.target.has_matrix_units,
    "in {case.dtype} the library follows the TF32 settings at each call": lambda case: case.dtype not in HALF_DTYPES,
    "it is too narrow for matrix instructions": lambda case: (
        min(case.conv.group_outputs, case.conv.terms - 1) < MATRIX_SIDE
    ),
    "the library's grouped kernels are faster": lambda case: (
        case.groups > 1 and (case.conv.taps < _LONG_GROUPED_FILTER or case.conv.group_inputs <= _NARROW_GROUP)
    ),
    "the library is faster with {case.conv.terms} products for each output": lambda case: (
        case.groups == 1 and case.conv.terms > _most_gemm_terms(case.conv)
    ),
}
# Nothing fuses with our C++ loop, so it takes a convolution only if one of these holds.
_FOR_CPP_LOOP: dict[str, Condition] = {
    "our loop takes the stride in vectors, where Inductor's loads would be scalar": lambda case: case.conv.stride > 1,
    "the rows are short, and Inductor's loads would be scalar at their padded ends": lambda case: (
        needs_padded_copy(case.x, case.conv) and case.has_short_rows and case.conv.left > 0
    ),
    "there is nothing to fuse, and our loop pads the input within the cache": lambda case: (
        case.has_nothing_to_fuse
        and (needs_padded_copy(case.x, case.conv) or (case.conv.left > 0 and not case.has_short_rows))
    ),
}


def _most_gemm_terms(conv: Filter) -> int:
    is_narrow_for_library = conv.group_inputs <= MATRIX_SIDE or conv.group_inputs % _HALVES_IN_A_VECTOR
    return _MOST_GEMM_TERMS_IF_NARROW if is_narrow_for_library else _MOST_GEMM_TERMS


def _if_dense(condition: Condition) -> Condition:
    return lambda case: not case.suits_direct_kernel and condition(case)


def _if_loop_fits(condition: Condition) -> Condition:
    return lambda case: case.fits_cpp_loop and condition(case) and not case.is_channels_last


ROUTES = RouteTable(
    {
        TracedForward: [
            *NOT_COVERED,
            Route(
                Choice.STOCK,
                "on a CPU, the library is faster on many depthwise rows that are too short to fill our vectors",
                when=lambda case: case.suits_onednn,
            ),
            *(Route(Choice.STOCK, f"it is dense, and {why}", _if_dense(holds)) for why, holds in _AGAINST_GEMM.items()),
        ],
        TracedBackward: [
            *NOT_COVERED,
            Route(
                Choice.STOCK,
                "its gradients are dense, and the library computes those faster",
                when=lambda case: not all(map(is_narrow, case.filters)),
            ),
            TYPES_DIFFER,
        ],
        Forward: [
            *(
                Route(Choice.CPP_LOOP, why, _if_loop_fits(holds), cpp.convolution)
                for why, holds in _FOR_CPP_LOOP.items()
            ),
            without_tile_kernels(portable.convolution),
            Route(
                Choice.TILE_KERNEL,
                "as an implicit matrix product it needs no transposes, and fuses with its consumers",
                when=lambda case: not any(holds(case) for holds in _AGAINST_GEMM.values()),
                lower=triton.matrix_product,
            ),
            Route(
                Choice.TILE_KERNEL,
                "its channels are last, so each thread computes a run of outputs for a few of them",
                when=lambda case: case.conv.is_depthwise and case.writes_channels_last,
                lower=triton.along_channels,
            ),
            Route(
                Choice.TILE_KERNEL,
                "each thread loads a window of inputs once, and computes several outputs from it",
                lower=triton.direct_convolution,
            ),
        ],
        WeightGradientCase: [
            without_tile_kernels(portable.weight_gradient),
            Route(
                Choice.INDUCTOR_IR,
                "the filter is too long for a thread to keep one sum for each tap",
                when=lambda case: case.conv.taps > _MOST_SUMMED_TAPS,
                lower=portable.weight_gradient,
            ),
            Route(
                Choice.TILE_KERNEL,
                "one pass over the input and the gradient serves every tap",
                lower=triton.weight_gradient,
            ),
        ],
    }
)


def lower_forward(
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
    case = Forward(x, weight, bias, conv, groups, [x.get_size()[0], sympy.Integer(channels), sympy.sympify(length)])
    may_get_loop = case.fits_cpp_loop and any(holds(case) for holds in _FOR_CPP_LOOP.values())
    if may_get_loop or (case.target.has_tile_kernels and conv.is_depthwise):
        freeze_layout(x)  # The layout then decides between two routes.
    return ROUTES.lower(case)


def lower_weight_gradient(
    grad: ir.TensorBox, x: ir.TensorBox, group_inputs: int, taps: int, stride: int, left: int, dilation: int
) -> tuple[ir.TensorBox, ir.TensorBox]:
    inputs, channels = V.graph.sizevars.guard_int_seq([x.get_size()[1], grad.get_size()[1]])
    conv = Filter(taps, stride, left, dilation, group_inputs, channels * group_inputs // inputs)
    return ROUTES.lower(WeightGradientCase(grad, x, conv, channels))
