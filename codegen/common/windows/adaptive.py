"""The windows of an adaptive pool along one axis. Sizes may be symbolic."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, ModularIndexing

from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.windows.protocol import Period, Tap, Window


@dataclass(frozen=True)
class Axis(Window):
    """An axis of ``size`` elements that is pooled into ``bins`` outputs.

    A *bin* is the window of one output. Bin ``i`` is ``[floor(i*size/bins), ceil((i+1)*size/bins))``.
    """

    @property
    def is_even(self) -> bool:
        """Whether the bins are known to be equal and disjoint."""
        return bool((self.size / self.bins).is_integer)

    @property
    def step(self) -> sympy.Expr | None:
        """The distance from one bin to the next, if it is known to be constant."""
        if self.is_even:
            return self.size / self.bins
        return self.size // self.bins if self.is_static and self.size % self.bins == 1 else None

    @property
    def is_uniform(self) -> bool:
        """Whether the bins are known to have the same size, though they may overlap."""
        return self.is_even or bool(self.widest == self.narrowest)

    @property
    def widest(self) -> sympy.Expr:
        """The size of the largest bin. With symbolic sizes it is an upper bound."""
        if self.is_even:
            return self.size / self.bins
        return ceil_div(self.size + self.bins - self._gcd, self.bins)

    @property
    def exactly_widest(self) -> sympy.Expr:
        """The exact size of the largest bin. If it is symbolic, it is so involved that only the host may compute it."""
        if self.is_static or self.is_even:
            return self.widest
        spare = Mod(self.size, self.bins)
        return FloorDiv(self.size, self.bins) + Min(spare, 1) + Min(Mod(self.bins, Max(spare, 1)), 1)

    @property
    def narrowest(self) -> int:
        """A lower bound on the size of every bin."""
        return int(ceil_div(self.size, self.bins)) if self.is_static else 1

    @property
    def largest_product(self) -> sympy.Expr:
        return sympy.Max(self.size, self.bins) if self.is_even else (self.size + 1) * (self.bins + 1)

    @property
    def fits_int32(self) -> bool:
        return self.is_static and bool(self.largest_product < 2**31)

    @property
    def _gcd(self) -> int:
        return math.gcd(int(self.size), int(self.bins)) if self.is_static else 1

    def start(self, index: sympy.Expr) -> sympy.Expr:
        return FloorDiv(index * self.size, self.bins) if self.step is None else index * self.step

    def end(self, index: sympy.Expr) -> sympy.Expr:
        return (index + 1) * self.widest if self.is_even else ceil_div((index + 1) * self.size, self.bins)

    def reach(self, index: sympy.Expr) -> sympy.Expr:
        """Returns the limit for bin ``index``: step ``n`` from the bin's start is inside it if ``n * bins < limit``.

        Kernels use this in place of ``end - start``. ptxas 12.8 fuses a 64-bit subtraction into the multiplication that
        stands for a division, and drops the carry when zero is subtracted. Kernels can subtract again once no supported
        Triton ships that ptxas.
        """
        return ModularIndexing(index * self.size, 1, self.bins) + self.size

    def integer(self, value: sympy.Expr) -> Any:
        """Returns ``value`` as a value in a kernel, in a type that holds all the arithmetic on this axis."""
        return ops.index_expr(value, torch.int32 if self.fits_int32 else torch.int64)

    def computed_reach(self, index: sympy.Expr) -> Any:
        """Computes ``reach``. For a static axis it uses ops, so that Inductor cannot rewrite the int32 arithmetic.

        Inductor evaluates an index expression that repeats along a dimension on the flat index of the whole tensor,
        where its products can overflow. The ops can go once Inductor bounds such products before it chooses int32.
        """
        if not self.is_static:
            return self.integer(self.reach(index))
        product, bins = self.integer(index * self.size), self.integer(self.bins)
        return ops.add(ops.sub(product, ops.mul(ops.truncdiv(product, bins), bins)), self.integer(self.size))

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        is_safe = self.is_uniform or (step.is_number and step < self.narrowest)
        inside = None if is_safe else ops.lt(self.integer(step * self.bins), self.computed_reach(output))
        return Tap(self.start(output) + step, inside, number=step)

    @property
    def period(self) -> Period | None:
        if not self.is_static:
            return None
        if self.step:
            return Period(1, int(self.step))
        return Period(int(self.bins) // self._gcd, int(self.size) // self._gcd)

    def regular_taps(self, output: int) -> list[Tap]:
        first = self.start(sympy.Integer(output))
        end = first + self.widest if self.step else self.end(sympy.Integer(output))
        return [Tap(position, number=step) for step, position in enumerate(range(first, end))]

    def inverse_width(self, index: sympy.Expr, dtype: torch.dtype) -> Any:
        """Returns 1 / the size of bin ``index``. A static axis has at most two such sizes, so it needs no division."""
        if not self.is_static:
            return ops.reciprocal(ops.index_expr(ceil_div(self.reach(index), self.bins), dtype))
        wide, narrow = (ops.constant(1 / int(width), dtype) for width in (self.widest, self.narrowest))
        if self.is_uniform:
            return wide
        return ops.where(ops.gt(self.computed_reach(index), self.integer(self.narrowest * self.bins)), wide, narrow)

    def transposed(self) -> "Axis":
        """Returns the axis whose bin ``i`` lists the bins of this axis that cover element ``i``."""
        return Axis(self.bins, self.size)


class TightAxis(Axis):
    """An axis for a kernel that loops over the steps of a bin, and is passed their exact number by the host."""

    @property
    def widest(self) -> sympy.Expr:
        return Axis(self.size, self.bins).exactly_widest


@dataclass(frozen=True)
class Shares(TightAxis):
    """The windows of an average's gradient. Each lists the bins that cover one element, with 1 / size as the weight."""

    dtype: torch.dtype
    is_of_shrinking_pool: bool  # In such a pool, at most two bins cover an element.

    tap_cost = 8

    @property
    def widest(self) -> sympy.Expr:
        return sympy.Integer(2) if self.is_of_shrinking_pool and not self.is_static else super().widest

    @property
    def step(self) -> sympy.Expr | None:
        """The weights repeat only where the pool's own bins do."""
        return super().step if self.is_even else None

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        tap = super().tap(output, step)
        return tap._replace(weight=self.transposed().inverse_width(tap.position, self.dtype))

    def regular_taps(self, output: int) -> list[Tap]:
        pool = self.transposed()
        return [tap._replace(weight=1 / len(pool.regular_taps(tap.position))) for tap in super().regular_taps(output)]
