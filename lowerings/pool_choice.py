"""Which pools get a C++ loop of ours in place of Inductor's C++. Each function gives the reason, if there is one.

Nothing fuses with a loop, so it must gain more than the pass over memory that a neighbour then takes.
"""

from collections.abc import Sequence

from torch._inductor import ir
from torch._inductor.utils import sympy_product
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


def forward(x: ir.TensorBox, axes: Sequence[Axis], is_average: bool, with_indices: bool) -> str | None:
    is_regular = all(axis.step is not None for axis in axes)
    if not _is_open(x, axes):
        return None
    window = hint(sympy_product([axis.widest for axis in axes]))
    is_large = window > UNROLL_LIMIT
    # Asking for the layout of a computed input would fix it. A global pool has too few windows for the threads.
    is_plain = is_regular and not with_indices and not is_computed(x) and any(axis.bins != 1 for axis in axes)
    if is_plain and window > 2 * UNROLL_LIMIT and has_channels_last(x, len(axes)):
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


def _is_open(operand: ir.TensorBox, axes: Sequence[Axis]) -> bool:
    size = [*operand.get_size()[: -len(axes)], *(axis.size for axis in axes)]
    return is_worth_a_loop(operand.get_device_or_error(), size)
