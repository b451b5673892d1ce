"""Computes an adaptive pool with small windows, or the gradient of such an average, with the window kernel.

The pool kernel finds the bounds of each window in each plane, which a window of a few elements does not repay. A thread
of the window kernel finds them once for several planes, or needs none where the windows repeat.
"""

from collections.abc import Sequence

from torch._inductor import ir

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.folds import Maximum, State, Sum
from inductor_ext.codegen.common.windows import Axis, Window
from inductor_ext.codegen.common.windows.adaptive import Shares, TightAxis
from inductor_ext.codegen.triton.pool.kernels import AvgPool
from inductor_ext.lowerings.common.ir_builders import Index, inlined
from inductor_ext.lowerings.common.layouts import freeze_layout
from inductor_ext.lowerings.common.separable import triton
from inductor_ext.lowerings.common.separable.cases import Separable
from inductor_ext.lowerings.pool.cases import Forward, Gradient
from inductor_ext.lowerings.pool.windows import inverse_area


def forward(case: Forward) -> Sequence[ir.TensorBox]:
    x, dtype = case.x, case.x.get_dtype()
    freeze_layout(x)
    operands = x, [inlined(x)], _by_dimension(x, [TightAxis(axis.size, axis.bins) for axis in case.axes])
    if case.kind is not AvgPool:
        return triton.fold(Separable("adaptive_max_pool", *operands, Maximum(dtype), [dtype]))

    def mean(state: State, index: Index) -> State:
        return (state[0] * inverse_area(case.axes, index[-len(case.axes) :], compute_dtype(dtype)),)

    return triton.fold(Separable("adaptive_avg_pool", *operands, Sum(dtype), [dtype], mean))


def gradient(case: Gradient) -> ir.TensorBox:
    grad, dtype = case.x, case.x.get_dtype()
    freeze_layout(grad)
    shares = [Shares(axis.bins, axis.size, compute_dtype(dtype), not case.guard_enlarges()) for axis in case.axes]
    windows = _by_dimension(grad, shares)
    return triton.fold(Separable("adaptive pool gradient", grad, [inlined(grad)], windows, Sum(dtype), [dtype]))[0]


def _by_dimension(x: ir.TensorBox, axes: Sequence[Axis]) -> dict[int, Window]:
    return {dim: axis for dim, axis in enumerate(axes, len(x.get_size()) - len(axes)) if axis.size != axis.bins}
