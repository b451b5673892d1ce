"""The classes of pools that ATen runs faster than Inductor's C++ does. Each function gives the reason, if there is one.

ATen rounds some half-precision sums at each step, so those stay ours whatever they cost.
"""

import math
from collections.abc import Sequence

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._bins import Axis
from inductor_ext.codegen.target import generator, hint
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.ir_helpers import UNROLL_LIMIT

_LARGE = 1 << 17  # elements; below, a call of ATen costs more than its loop saves
_VECTOR = 8  # elements
_SMALL_WINDOW = 32  # elements
_SYMBOLIC = "on a CPU, ATen is faster where bins depend on symbolic sizes"


def forward(x: ir.TensorBox, axes: Sequence[Axis], is_average: bool, with_indices: bool) -> str | None:
    is_2d, is_half, window = len(axes) == 2, x.get_dtype().itemsize == 2, _window(axes)
    if not _is_open(x, axes) or (is_average and is_half and not is_2d):
        return None
    is_last = is_2d and len(x.get_size()) == 4 and neighbours.memory_strides(x)[1] == 1
    if is_last and with_indices:
        return "on a CPU, ATen finds the indices of a channels-last input faster"
    if not is_last and hint(axes[-1].size) < _VECTOR and axes[-1].bins != 1 and window > UNROLL_LIMIT:
        return "on a CPU, ATen is faster on tall windows in rows that fill no vector"
    if all(axis.step is not None for axis in axes):
        return None
    if with_indices and is_half and not is_2d:
        return "on a CPU, ATen finds the indices of a half-precision volume faster"
    if not all(axis.is_static for axis in axes):
        is_plain_maximum = is_2d and not (is_average or with_indices or is_last)
        return None if is_plain_maximum and window >= _SMALL_WINDOW else _SYMBOLIC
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
    sums_in_half = grad.get_dtype() in (torch.float16, torch.bfloat16) and not all(axis.is_even for axis in axes)
    return (
        "on a CPU, ATen's scatter is faster, and as repeatable" if _is_open(grad, axes) and not sums_in_half else None
    )


def _is_open(operand: ir.TensorBox, axes: Sequence[Axis]) -> bool:
    """A package could not call ATen through our op."""
    elements = math.prod(map(hint, [*operand.get_size()[: -len(axes)], *(axis.size for axis in axes)]))
    return generator(operand.get_device_or_error()) == "cpp" and elements >= _LARGE and not V.aot_compilation


def _window(axes: Sequence[Axis]) -> float:
    return math.prod(hint(axis.size) / max(hint(axis.bins), 1) for axis in axes)
