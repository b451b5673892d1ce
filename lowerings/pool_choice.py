"""Which pools get a C++ loop of ours in place of Inductor's C++. Each function gives the reason, if there is one.

Nothing fuses with a loop, so it must gain more than the pass over memory that a neighbour then takes.
"""

import math
from collections.abc import Sequence

from torch._inductor import ir
from torch._inductor.utils import parallel_num_threads, sympy_product
from torch._inductor.virtualized import V

from inductor_ext._bins import Axis
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.codegen.target import hint
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.ir_helpers import UNROLL_LIMIT, fills_no_vector, is_computed
from inductor_ext.lowerings.pool_loops import has_channels_last

_IN_ORDER = "large windows are read in the order of memory"
_SYMBOLIC = "a table of the bins saves dividing by symbolic sizes"
_UNEVEN = "a table of the bins saves masks and divisions, and there is nothing to fuse"
_LARGEST_GLOBAL_AVERAGE = 1 << 17  # up to here, no sum in the loop is longer than those of Inductor's cascade


def forward(x: ir.TensorBox, axes: Sequence[Axis], is_average: bool, with_indices: bool) -> str | None:
    is_regular = all(axis.step is not None for axis in axes)
    if not _is_open(x, axes):
        return None
    window = hint(sympy_product([axis.widest for axis in axes]))
    is_large = window > UNROLL_LIMIT
    # Asking for the layout of a computed input would fix it.
    is_plain = is_regular and not with_indices and not is_computed(x)
    is_far_strided = is_plain and window > 2 * UNROLL_LIMIT and has_channels_last(x, len(axes))
    if is_far_strided and (any(axis.bins != 1 for axis in axes) or _suits_global_loop(x, axes, is_average)):
        return _IN_ORDER
    if is_regular and is_average:
        return None
    is_last, is_in_memory = has_channels_last(x, len(axes)), neighbours.operation_count(x) == 0
    if with_indices:
        pays = is_last or is_in_memory or not is_regular
        plane = sympy_product([axis.size for axis in axes])
        fits_lanes = pays and V.graph.sizevars.evaluate_expr(plane < 2**31, fallback_value=False)
        return "one pass finds the maxima and their indices, in vectors" if fits_lanes else None
    if is_regular:
        is_scalar = is_large and not is_last and axes[-1].bins != 1 and fills_no_vector(hint(axes[-1].size))
        return "rows that fill no vector would get a scalar maximum" if is_scalar else None
    if not all(axis.is_static for axis in axes):
        return _SYMBOLIC
    if is_last:
        return _IN_ORDER if is_large else None
    return _UNEVEN if is_in_memory else None


def average_backward(grad: ir.TensorBox, axes: Sequence[Axis]) -> str | None:
    if not _is_open(grad, axes) or all(axis.is_even for axis in axes):
        return None
    if not all(axis.is_static for axis in axes):
        return _SYMBOLIC
    return None if neighbours.all_readers_fuse(V.graph.current_node) else _UNEVEN


def max_backward(grad: ir.TensorBox, axes: Sequence[Axis]) -> str | None:
    return "on a CPU, a scatter is faster than a gather, and as repeatable" if _is_open(grad, axes) else None


def _suits_global_loop(x: ir.TensorBox, axes: Sequence[Axis], is_average: bool) -> bool:
    """Each thread needs an image of its own, and the input must need no copy."""
    size = list(map(hint, x.get_size()))
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(size, neighbours.memory_strides(x)))
    if span != math.prod(size) or math.prod(size[: -len(axes) - 1]) < parallel_num_threads():
        return False
    stays_accurate = sympy_product([axis.size for axis in axes]) <= _LARGEST_GLOBAL_AVERAGE
    return not is_average or V.graph.sizevars.evaluate_expr(stays_accurate, fallback_value=False)


def _is_open(operand: ir.TensorBox, axes: Sequence[Axis]) -> bool:
    size = [*operand.get_size()[: -len(axes)], *(axis.size for axis in axes)]
    return is_worth_a_loop(operand.get_device_or_error(), size)
