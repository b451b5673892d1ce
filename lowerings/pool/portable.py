"""Adaptive pooling as Inductor IR, for any rank and any code generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import AvgPool
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, realized
from inductor_ext.lowerings.common.rounding import as_stored
from inductor_ext.lowerings.common.winners import winner
from inductor_ext.lowerings.pool import packed_maximum
from inductor_ext.lowerings.pool.cases import Forward
from inductor_ext.lowerings.pool.reductions import means, reduce_windows
from inductor_ext.lowerings.pool.windows import Windows


def forward(case: Forward) -> Sequence[ir.TensorBox]:
    x, axes = case.x, case.axes
    if not case.with_indices:
        return [realized((average if case.kind is AvgPool else maximum)(inlined(x), axes))]
    if packed := packed_maximum.maximum_with_indices(as_stored(x), axes):
        return list(map(realized, packed))
    x.realize()  # Both passes must see the same bits, and a fused producer need not give them.
    return _in_two_passes(as_stored(x), axes)


def average(x: ir.Pointwise, axes: Sequence[Axis]) -> ir.TensorBox:
    wide = compute_dtype(x.dtype)
    widened = expression(x, x.get_size(), lambda index: ops.to_dtype(x.inner_fn(index), wide, src_dtype=x.dtype), wide)
    return means(reduce_windows(widened, axes, "sum", 0.0), axes, x.dtype)


def maximum(x: ir.Pointwise, axes: Sequence[Axis]) -> ir.TensorBox:
    return reduce_windows(x, axes, "max", float("-inf"))


def _in_two_passes(x: ir.Pointwise, axes: Sequence[Axis]) -> tuple[ir.TensorBox, ir.TensorBox]:
    """Finds each window's maximum, and then its position. Padding follows the first element, so it never wins."""
    windows, plane = Windows(x, axes), [axis.size for axis in axes]
    dtype = torch.int32 if V.graph.sizevars.statically_known_lt(sympy_product(plane), 2**30) else torch.int64

    def candidate(index: Index, inner: Index) -> Any:
        return windows.read(x.inner_fn, index, inner, float("-inf"))

    def position(index: Index, inner: Index) -> Any:
        element = windows.element(index, inner)[windows.batch_rank :]
        return ops.to_dtype(
            ops.index_expr(sympy_dot(element, ir.FlexibleLayout.contiguous_strides(plane)), dtype), dtype
        )

    return winner(x, windows.result_size, windows.extent, candidate, position, dtype)
