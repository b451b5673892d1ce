"""The classes of pools that ATen runs faster than Inductor's C++ does. Each function gives the reason, if there is one.

ATen rounds some half-precision sums at each step, so those stay ours whatever they cost.
"""

import math
from collections.abc import Sequence

from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._bins import Axis
from inductor_ext.codegen.target import generator, hint
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.ir_helpers import UNROLL_LIMIT

_LARGE = 1 << 17  # elements; below, a call of ATen costs more than its loop saves
_SMALL_WINDOW, _SMALL_ROW = 32, 8  # elements
_SYMBOLIC = "on a CPU, ATen is faster where bins depend on symbolic sizes"


def forward(x: ir.TensorBox, axes: Sequence[Axis], is_average: bool, with_indices: bool) -> str | None:
    is_2d, is_half, window = len(axes) == 2, x.get_dtype().itemsize == 2, _window(axes)
    if not _is_open(x, axes) or (is_average and is_half and not is_2d):
        return None
    is_last = is_2d and len(x.get_size()) == 4 and neighbours.memory_strides(x)[1] == 1
    if is_last and with_indices:
        return "on a CPU, ATen finds the indices of a channels-last input faster"
    if all(axis.step is not None for axis in axes):
        return None
    if with_indices and (x.get_dtype().itemsize == 8 or (is_half and not is_2d)):
        return "on a CPU, ATen finds indices faster in float64, and in half-precision volumes"
    if not all(axis.is_static for axis in axes):
        is_plain_maximum = is_2d and not (is_average or with_indices or is_last)
        is_large = window >= (_SMALL_ROW if axes[0].size == 1 else _SMALL_WINDOW)
        return None if is_plain_maximum and is_large else _SYMBOLIC
    if is_last and window > UNROLL_LIMIT and (is_average or is_half):
        return "on a CPU, ATen is faster on large uneven windows with channels last"
    if not is_last and is_average and is_half and window < _SMALL_WINDOW // 2:
        return "on a CPU, ATen is faster on small uneven windows in half precision"
    return None


def average_backward(grad: ir.TensorBox, axes: Sequence[Axis]) -> str | None:
    if grad.get_dtype().itemsize == 2 or all(axis.is_even for axis in axes) or not _is_open(grad, axes):
        return None
    if not all(axis.is_static for axis in axes):
        return _SYMBOLIC
    return "on a CPU, ATen is faster on uneven windows of middling size" if 16 <= _window(axes) < 256 else None


def max_backward(grad: ir.TensorBox, axes: Sequence[Axis]) -> str | None:
    # With one uneven axis an element has at most two terms, so ATen too rounds once.
    terms = math.prod(1 if axis.is_even else 2 if axis.is_static and axis.bins < axis.size else 3 for axis in axes)
    if not _is_open(grad, axes) or (grad.get_dtype().itemsize == 2 and terms > 2):
        return None
    return "on a CPU, ATen's scatter is faster, and as repeatable"


def _is_open(operand: ir.TensorBox, axes: Sequence[Axis]) -> bool:
    """A package could not call ATen through our op."""
    elements = math.prod(map(hint, [*operand.get_size()[: -len(axes)], *(axis.size for axis in axes)]))
    return generator(operand.get_device_or_error()) == "cpp" and elements >= _LARGE and not V.aot_compilation


def _window(axes: Sequence[Axis]) -> float:
    return math.prod(hint(axis.size) / max(hint(axis.bins), 1) for axis in axes)
