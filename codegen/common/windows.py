"""Which inputs an output reads along one axis, for adaptive pools and for filters. Sizes may be symbolic."""

import math
from dataclasses import dataclass

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, ModularIndexing

from inductor_ext.codegen.common.arithmetic import ceil_div


@dataclass(frozen=True)
class Axis:
    """An axis of ``size`` elements that is pooled into ``bins`` outputs.

    A *bin* is the window of one output. Bin ``i`` is ``[floor(i*size/bins), ceil((i+1)*size/bins))``.
    """

    size: sympy.Expr
    bins: sympy.Expr

    @property
    def is_static(self) -> bool:
        return bool(self.size.is_number and self.bins.is_number)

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
        """A bound on the intermediate values of ``start`` and ``end``."""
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

    def transposed(self) -> "Axis":
        """Returns the axis whose bin ``i`` lists the bins of this axis that cover element ``i``."""
        return Axis(self.bins, self.size)


@dataclass(frozen=True)
class Filter:
    """The geometry of a conv1d. Output ``i`` reads the inputs ``i*stride + tap*dilation - left``, padded with zeros."""

    taps: int
    stride: int
    left: int
    dilation: int
    group_inputs: int  # This many input channels form a group.
    group_outputs: int

    @property
    def terms(self) -> int:
        return self.taps * self.group_inputs

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads one input channel, which no other output channel reads."""
        return self.group_inputs == self.group_outputs == 1

    def position(self, output: sympy.Expr | int, tap: sympy.Expr | int) -> sympy.Expr:
        return output * self.stride + tap * self.dilation - self.left

    def input_channel(self, channel: sympy.Expr, member: sympy.Expr | int, channels: sympy.Expr) -> sympy.Expr:
        """Returns input channel ``member`` of the group of output ``channel``, which is one of ``channels`` outputs."""
        group = 0 if channels == self.group_outputs else FloorDiv(channel, self.group_outputs)
        return sympy.sympify(group * self.group_inputs + member)
