"""States each fixed pool and each gradient as a fold of separable windows."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.folds import Maximum, MaximumWithOffset, OffsetFormat, State, Sum, SumOfWinners
from inductor_ext.codegen.common.windows import Window
from inductor_ext.codegen.common.windows.sliding import Sliding
from inductor_ext.codegen.triton.pool.plan import UNROLL
from inductor_ext.lowerings.common.ir_builders import UNROLL_LIMIT, Index, inlined
from inductor_ext.lowerings.common.layouts import memory_strides
from inductor_ext.lowerings.common.producers import store_if_costly
from inductor_ext.lowerings.common.rounding import as_stored
from inductor_ext.lowerings.common.separable.cases import Separable, scaled, traced_result_size
from inductor_ext.lowerings.pool.fixed.geometry import Geometry

_LARGE_WINDOW = 48  # From this many taps, several threads should share a window if no other window overlaps it.
_SHORT_ROW_BYTES = 64  # On longer rows, the kernel of the adaptive pools is faster than a plain reduction.


@dataclass(frozen=True)
class Operands:
    """An example operand of a fixed pool, from which we tell whether ATen has to compute the pool."""

    x: Tensor
    geometry: Geometry
    is_average: bool
    divisor_override: int | None


@dataclass(frozen=True)
class Forward(Separable):
    has_own_divisor: bool = False

    @property
    def has_large_tiles(self) -> bool:
        """Whether its windows are large, and cover the start of each axis like the even bins of an adaptive pool."""
        is_large = self.taps >= _LARGE_WINDOW and not self.has_own_divisor
        return is_large and all(map(_tiles_its_axis, self.windows.values()))

    @property
    def has_small_odd_tiles(self) -> bool:
        """Whether it gives no offsets, and small windows whose width is no power of two tile its contiguous rows."""
        last = self.windows.get(len(self.x.get_size()) - 1)
        if not last or len(self.dtypes) > 1 or self.taps > UNROLL_LIMIT or int(last.widest).bit_count() == 1:
            return False
        are_tiles = all(window.is_static and _tiles_its_axis(window) for window in self.windows.values())
        return are_tiles and memory_strides(self.x)[-1] == 1

    @property
    def has_short_aligned_rows(self) -> bool:
        """Whether its rows are contiguous and short, and their windows have a width of a power of two."""
        *_, width = size = self.x.get_size()
        last = self.windows.get(len(size) - 1)
        if not last or len(self.dtypes) > 1 or not all(window.is_static for window in self.windows.values()):
            return False
        is_aligned = int(last.widest).bit_count() == 1 and width % last.widest == 0
        return is_aligned and width * self.dtypes[0].itemsize <= _SHORT_ROW_BYTES and memory_strides(self.x)[-1] == 1


@dataclass(frozen=True, kw_only=True)
class MaxGradient(Separable):
    """Here ``x`` is the gradient of the pool's output."""

    winners: ir.TensorBox  # It holds offsets or, if no pool in this graph computes them, int64 indices.
    pool: Mapping[int, Sliding]  # These are the forward's windows along all pooled dimensions.
    offsets: OffsetFormat

    @property
    def has_foreign_indices(self) -> bool:
        return self.winners.get_dtype() == torch.int64

    @property
    def plane(self) -> list[sympy.Expr]:
        return [window.size for window in self.pool.values()]


def _tiles_its_axis(window: Any) -> bool:
    is_dense = window.padding == 0 and window.dilation == 1 and (window.stride == window.taps or window.bins == 1)
    return is_dense and V.graph.sizevars.statically_known_leq(window.bins * window.taps, window.size)


def _folded(windows: Mapping[int, Sliding]) -> dict[int, Window]:
    return {dim: window for dim, window in windows.items() if not window.is_identity}


def _transposed(windows: Mapping[int, Sliding]) -> dict[int, Window]:
    return {dim: window.transposed() for dim, window in _folded(windows).items()}


def windows_of_gradient(grad: ir.TensorBox, plane: Sequence[sympy.Expr], geometry: Geometry) -> dict[int, Sliding]:
    return geometry.windows([*grad.get_size()[: -len(plane)], *plane], grad.get_size())


@dataclass(frozen=True)
class _Divisor:
    windows: Mapping[int, Sliding]
    counts_padding: bool
    override: int | None
    dtype: torch.dtype

    @property
    def is_constant(self) -> bool:
        return bool(self.override) or all(each.counts_all_taps(self.counts_padding) for each in self.windows.values())

    def inverse(self, index: Index) -> Any:
        """Returns 1 over what the output at ``index`` is divided by."""
        if self.is_constant:
            return ops.constant(
                1 / (self.override or math.prod(each.taps for each in self.windows.values())), self.dtype
            )
        counts = [window.count(sympy.sympify(index[dim]), self.counts_padding) for dim, window in self.windows.items()]
        return ops.reciprocal(functools.reduce(ops.mul, [ops.to_dtype(count, self.dtype) for count in counts]))

    def divided(self, state: State, index: Index) -> State:
        return (state[0] * self.inverse(index),)


def _store_costly_producer(x: ir.TensorBox, geometry: Geometry) -> None:
    """Stores ``x`` if its producer would make a kernel slow to build. Each unrolled tap repeats the producer."""
    store_if_costly(x, range(-geometry.rank, 0), min(math.prod(geometry.kernel), UNROLL))


def average(x: ir.TensorBox, geometry: Geometry, counts_padding: bool, override: int | None) -> Forward:
    _store_costly_producer(x, geometry)
    windows, dtype = geometry.windows(x.get_size(), traced_result_size()), x.get_dtype()
    divisor = _Divisor(windows, counts_padding, override, compute_dtype(dtype))
    arguments = x, [inlined(x)], _folded(windows), Sum(dtype), [dtype], divisor.divided
    return Forward("avg_pool", *arguments, has_own_divisor=bool(override))


def average_gradient(
    grad: ir.TensorBox, windows: Mapping[int, Sliding], counts_padding: bool, override: int | None
) -> Separable:
    dtype, name = grad.get_dtype(), "avg_pool gradient"
    divisor = _Divisor(windows, counts_padding, override, compute_dtype(dtype))
    if divisor.is_constant:
        return Separable(name, grad, [inlined(grad)], _transposed(windows), Sum(dtype), [dtype], divisor.divided)
    return Separable(name, grad, [scaled(grad, divisor.inverse)], _transposed(windows), Sum(dtype), [dtype])


def maximum(x: ir.TensorBox, geometry: Geometry, with_offsets: bool) -> Forward:
    _store_costly_producer(x, geometry)
    windows, dtype = geometry.windows(x.get_size(), traced_result_size()), x.get_dtype()
    if not with_offsets:
        return Forward("max_pool", x, [inlined(x)], _folded(windows), Maximum(dtype), [dtype])
    offsets = geometry.offsets(len(x.get_size()))

    def never_in_the_padding(state: State, index: Index) -> State:
        """If a window holds only -inf, its first tap wins. Eager names its first element that is not padding."""
        value, offset = state
        firsts = {dim: window.first_real_tap(sympy.sympify(index[dim])) for dim, window in windows.items()}
        fields = [first * offsets.placed(dim, 1) for dim, first in firsts.items() if first is not None]
        if not fields:
            return state
        is_lowest = ops.eq(value, ops.constant(float("-inf"), compute_dtype(dtype)))
        return value, ops.where(is_lowest, functools.reduce(ops.add, fields), offset)

    fold, dtypes = MaximumWithOffset(dtype, offsets), [dtype, offsets.dtype]
    return Forward("max_pool with offsets", x, [as_stored(x)], _folded(windows), fold, dtypes, never_in_the_padding)


def maximum_gradient(
    grad: ir.TensorBox, winners: ir.TensorBox, windows: Mapping[int, Sliding], geometry: Geometry
) -> MaxGradient:
    dtype, offsets = grad.get_dtype(), geometry.offsets(len(grad.get_size()))
    arguments = grad, [inlined(grad), inlined(winners)], _transposed(windows), SumOfWinners(dtype, offsets), [dtype]
    return MaxGradient("max_pool gradient", *arguments, winners=winners, pool=windows, offsets=offsets)
