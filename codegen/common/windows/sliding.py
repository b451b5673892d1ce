"""The windows of ``max_pool`` and ``avg_pool`` along one axis, and those of their gradients."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.codegen.common.windows.protocol import Period, Tap, Window, all_hold, is_below


@dataclass(frozen=True)
class Sliding(Window):
    """Output ``i`` reads those of the inputs ``i*stride + tap*dilation - padding`` that exist."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def widest(self) -> sympy.Expr:
        return sympy.Integer(self.taps)

    @property
    def period(self) -> Period:
        return Period(1, self.stride)

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == 1

    def position(self, output: sympy.Expr | int, step: sympy.Expr | int) -> Any:
        return output * self.stride + step * self.dilation - self.padding

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        position = self.position(output, step)
        earliest, latest = (step, step) if step.is_number else (0, self.taps - 1)
        tests = [
            is_below(-1, position) if self.position(0, earliest) < 0 else None,
            is_below(position, self.size) if self._may_pass(self.size, latest) else None,
        ]
        return Tap(position, all_hold(tests), number=step)

    def regular_taps(self, output: int) -> list[Tap]:
        return [Tap(self.position(output, step), number=step) for step in range(self.taps)]

    def transposed(self) -> "Covering":
        return Covering(self.bins, self.size, self)

    def _may_pass(self, end: sympy.Expr, step: sympy.Expr | int) -> bool:
        """Whether tap ``step`` of the last window may lie at ``end`` or beyond it."""
        return not V.graph.sizevars.statically_known_lt(self.position(self.bins - 1, step), end)

    def counts_all_taps(self, counts_padding: bool) -> bool:
        """Whether ``count`` is the same for every output."""
        spare = self.padding if counts_padding else 0
        return self.padding == spare and not self._may_pass(self.size + spare, self.taps - 1)

    def count(self, output: sympy.Expr, counts_padding: bool) -> Any:
        """Returns what an average divides by. What ``ceil_mode`` lets hang over the padding never counts."""
        spare = self.padding if counts_padding else 0
        if self.counts_all_taps(counts_padding):
            return ops.constant(self.taps, torch.int64)
        start, end, lowest, highest = (
            ops.index_expr(sympy.sympify(each), torch.int64)
            for each in (self.position(output, 0), self.position(output, self.taps), -spare, self.size + spare)
        )
        return ops.minimum(end, highest) - ops.maximum(start, lowest)

    def first_real_tap(self, output: sympy.Expr) -> Any:
        """Returns the number of the first tap that is not in the padding before the axis, or None if it is 0."""
        if not self.padding or self.position(output, 0).is_nonnegative:
            return None
        missing = ops.maximum(ops.index_expr(-self.position(output, 0), torch.int64), ops.constant(0, torch.int64))
        rounded_up = ops.to_dtype(missing, torch.int32) + ops.constant(self.dilation - 1, torch.int32)
        return ops.truncdiv(rounded_up, ops.constant(self.dilation, torch.int32))


@dataclass(frozen=True)
class Covering(Window):
    """For each input of a pool, the outputs whose windows cover it. A tap's number is the input's place there."""

    pool: Sliding

    tap_cost = 5

    @property
    def widest(self) -> sympy.Expr:
        return sympy.Integer(self.pool.taps if self.pool.dilation > 1 else math.ceil(self.pool.taps / self.pool.stride))

    @property
    def period(self) -> Period:
        return Period(self.pool.stride, 1)

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        pool, shifted = self.pool, output + self.pool.padding
        if pool.dilation == 1:
            position = FloorDiv(shifted, pool.stride) - step
            number = ModularIndexing(shifted, 1, pool.stride) + step * pool.stride
            always_fits = pool.taps % pool.stride == 0 or (step.is_number and step < pool.taps // pool.stride)
            fits = None if always_fits else is_below(number, pool.taps)
        else:
            # Inductor assumes that what it divides is not negative, so the dividend is moved up by whole strides.
            lift = math.ceil(pool.taps * pool.dilation / pool.stride)
            distance = shifted - step * pool.dilation + lift * pool.stride
            position, number = FloorDiv(distance, pool.stride) - lift, step
            fits = is_below(ModularIndexing(distance, 1, pool.stride), 1) if pool.stride > 1 else None
        return Tap(position, all_hold([is_below(-1, position), is_below(position, self.size), fits]), number=number)

    def regular_taps(self, output: int) -> list[Tap]:
        starts = [(output - self.pool.position(0, step), step) for step in reversed(range(self.pool.taps))]
        return [Tap(start // self.pool.stride, number=step) for start, step in starts if start % self.pool.stride == 0]

    def transposed(self) -> Sliding:
        return self.pool
