"""What one thread of the window kernel does along one dimension. The kernel and its planner both ask this."""

from dataclasses import dataclass
from functools import cached_property

import sympy
from torch._inductor.virtualized import V

from inductor_ext.codegen.common.arithmetic import ceil_div, is_multiple
from inductor_ext.codegen.common.windows import Tap, Window


@dataclass(frozen=True)
class Run:
    """A thread computes ``length`` neighbouring outputs. An *item* is the number of such a run along the axis.

    A run is *regular* if it spans whole periods of the windows. Its taps then lie at known distances from its first
    input. Any other run has one output, whose taps the kernel finds as it runs.
    """

    window: Window
    length: int = 1
    unroll: int = 0  # If it is not zero, a loop takes this many taps in each iteration.

    @cached_property
    def is_regular(self) -> bool:
        period = self.window.period
        return period is not None and self.length % period.outputs == 0 and not self.unroll

    @cached_property
    def items(self) -> sympy.Expr:
        return ceil_div(self.window.bins, self.length)

    @property
    def outputs(self) -> range:
        """The outputs of a run, without those that no run has."""
        return range(min(self.length, int(self.window.bins)) if self.window.bins.is_number else self.length)

    @cached_property
    def advance(self) -> int:
        """How many inputs lie between one regular run and the next."""
        assert self.window.period is not None
        return self.length // self.window.period.outputs * self.window.period.inputs

    def may_pass_end(self, position: int) -> bool:
        """Whether the input at ``position`` in some regular run lies beyond the last input."""
        return not V.graph.sizevars.statically_known_lt((self.items - 1) * self.advance + position, self.window.size)

    def may_lack(self, output: int) -> bool:
        """Whether the last run ends before ``output``."""
        is_whole = is_multiple(self.window.bins, self.length)
        return not is_whole and not V.graph.sizevars.statically_known_lt(
            (self.items - 1) * self.length + output, self.window.bins
        )

    def existing(self, taps: list[Tap]) -> list[Tap]:
        """Drops the regular ``taps`` that lie outside the axis in every run, or moves them to its edge."""
        size = self.window.size
        lowest = -int(self.items - 1) * self.advance if self.items.is_number else taps[0].position if taps else 0
        highest = int(size) - 1 if size.is_number else max((tap.position for tap in taps), default=0)
        if self.window.repeats_edge:
            return [tap._replace(position=min(max(tap.position, lowest), highest)) for tap in taps]
        return [tap for tap in taps if lowest <= tap.position <= highest]
