"""Lowers pools and their gradients to the C++ loops of ``codegen/cpp``, which take dense operands."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.cpp.loop_buffer import Loop, launch_loop
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPool, MaxPoolWithIndices
from inductor_ext.lowerings.common.layouts import freeze_layout, is_channels_last, memory_order
from inductor_ext.lowerings.pool.cases import Forward, Gradient

# These are the values of the enum ``Fold`` in ``pool.hpp``.
_REDUCTIONS = {AvgPool: "average", MaxPool: "maximum", MaxPoolWithIndices: "maximum_with_indices"}


def forward(case: Forward) -> Sequence[ir.TensorBox]:
    x, axes = case.x, case.axes
    size = [*x.get_size()[: -len(axes)], *case.bins]
    if case.kind is AvgPool and case.is_global:  # The plane becomes one long row, which the loop sums in pieces.
        axes = [*[Axis(sympy.S.One, sympy.S.One)] * (len(axes) - 1), Axis(case.window, sympy.S.One)]
    loop, order = _loop("pool.hpp", f"pool<Fold::{_REDUCTIONS[case.kind]}>", size, axes, case.is_channels_last)
    return launch_loop(loop, [x], size, order, [x.get_dtype(), *[torch.int64] * case.with_indices])


def gradient(case: Gradient) -> ir.TensorBox:
    grad, axes = case.x, case.axes
    function, inputs = ("average_gradient", [grad]) if case.indices is None else ("max_gradient", [grad, case.indices])
    size = [*grad.get_size()[: -len(axes)], *(axis.size for axis in axes)]
    loop, order = _loop("pool_backward.hpp", function, size, axes, case.writes_channels_last)
    return launch_loop(loop, inputs, size, order, [grad.get_dtype()])[0]


def fixed_max_gradient(
    grad: ir.TensorBox, indices: ir.TensorBox, plane: Sequence[sympy.Expr], overlaps: bool
) -> ir.TensorBox:
    """The loop of the adaptive gradient only follows the indices, and so serves a fixed pool too."""
    freeze_layout(grad)
    size, axes = [*grad.get_size()[: -len(plane)], *plane], list(map(Axis, plane, grad.get_size()[-len(plane) :]))
    function, is_last = f"max_gradient<{str(overlaps).lower()}>", is_channels_last(grad, len(plane))
    loop, order = _loop("pool_backward.hpp", function, size, axes, is_last)
    return launch_loop(loop, [grad, indices], size, order, [grad.get_dtype()])[0]


def _loop(
    header: str, function: str, size: Sequence[sympy.Expr], axes: Sequence[Axis], channels_last: bool
) -> tuple[Loop, list[int]]:
    """The loop, and the order of its operands' dimensions."""
    outer = list(size[: -len(axes)])
    channels = outer.pop() if channels_last else sympy.S.One
    order = memory_order(len(size), channels_last, channel_dim=len(outer))
    volume = [(1, 1), (1, 1), *((axis.size, axis.bins) for axis in axes)][-3:]
    return Loop(("bins.hpp", header), function, (sympy_product(outer), *volume, channels)), order
