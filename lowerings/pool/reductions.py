"""Sums and maxima over the windows of an adaptive pool, as Inductor IR."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import target_of
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, reduce, tensor
from inductor_ext.lowerings.common.layouts import freeze_layout, is_channels_last, memory_strides
from inductor_ext.lowerings.common.producers import operation_count
from inductor_ext.lowerings.pool.windows import InsetWindows, Windows, area

_TALL = 8  # From this many rows in a window, the reduced columns take at most a quarter of the input's bytes.
_WIDE = 16  # This many elements fill a vector.
_FEW_OPERATIONS = 8  # A producer with more operations is too slow to generate once for each element of a window.


def reduce_windows(x: ir.Pointwise, axes: Sequence[Axis], kind: str, identity: float) -> ir.TensorBox:
    """Reduces each window, in two steps where that suits a CPU better.

    Reducing the rows first keeps strided loads close together. Reducing the columns first vectorises tall, narrow
    windows.
    """
    (*outer, last), target = axes, target_of(x)
    if _is_far_strided(x, axes):
        rows = _in_one_step(x, [*(Axis(axis.size, axis.size) for axis in outer), last], kind, identity)
        return _in_one_step(inlined(rows), [*outer, Axis(last.bins, last.bins)], kind, identity)
    height = hint(sympy_product([axis.widest for axis in outer]))
    is_squat = target.has_explicit_vectors and last.is_even and hint(last.widest) >= height
    is_wide = last.is_even and (last.bins == 1 or hint(last.widest) >= _WIDE)
    if target.prefers_contiguous_loops and height >= _TALL and not is_squat and not is_wide:
        freeze_layout(x)
        if memory_strides(x)[-1] == 1:
            columns = _in_one_step(x, [*outer, Axis(last.size, last.size)], kind, identity)
            return _in_one_step(inlined(columns), [last], kind, identity)
    is_plain = all(axis.step is not None for axis in axes) and operation_count(x) <= _FEW_OPERATIONS
    return _in_one_step(x, axes, kind, identity, is_plain and not is_wide)


def _is_far_strided(x: ir.Pointwise, axes: Sequence[Axis]) -> bool:
    """Whether it is a large global pool with channels last, which C++ would walk whole for each vector of channels."""
    if any(axis.bins != 1 for axis in axes) or not is_worth_a_loop(target_of(x), x.get_size()):
        return False
    *_, channels = x.get_size()[: -len(axes)]
    height, width = hint(sympy_product([axis.size for axis in axes[:-1]])), hint(axes[-1].size)
    is_large = min(height, width) >= _TALL and hint(channels) >= _WIDE
    return is_large and is_channels_last(x, len(axes))


def _in_one_step(
    x: ir.Pointwise, axes: Sequence[Axis], kind: str, identity: float, is_plain: bool = False
) -> ir.TensorBox:
    windows = (InsetWindows if target_of(x).has_explicit_vectors else Windows)(x, axes)

    def term(index: Index, inner: Index) -> Any:
        return windows.read(x.inner_fn, index, inner, identity)

    return reduce(x, kind, x.dtype, windows.result_size, windows.extent, term, has_plain_loads=is_plain)


def means(totals: ir.TensorBox, axes: Sequence[Axis], dtype: torch.dtype) -> ir.TensorBox:
    total, wide = totals.make_loader(), totals.get_dtype()

    def mean(index: Index) -> Any:
        quotient = ops.truediv(total(index), area(axes, index[-len(axes) :], wide))
        return ops.to_dtype(quotient, dtype, src_dtype=wide)

    return tensor(expression(totals, totals.get_size(), mean, dtype))
