"""What one thread of a depthwise kernel does along one spatial axis. The kernels and their planner both ask this."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import sympy
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.codegen.common.arithmetic import ceil_div, is_multiple
from inductor_ext.codegen.common.windows.sliding import Covering, Sliding


def filter_of(window: Sliding | Covering) -> Sliding:
    """Returns the forward's windows, which hold the taps, the stride and the dilation of its gradient too."""
    return window.pool if isinstance(window, Covering) else window


class Product(NamedTuple):
    """Says that an output takes the input at ``position`` times a tap. Both are counted from the thread's first."""

    output: int
    position: int
    tap: int


class Block(NamedTuple):
    """Some taps whose products are written out. If ``repeats`` is over one, the same code serves further taps.

    Each repetition moves the inputs on by the dilation, and the taps by ``tap_step``.
    """

    products: list[Product]
    repeats: int = 1
    tap_step: int = 0

    @property
    def positions(self) -> list[int]:
        return sorted({each.position for each in self.products})

    @property
    def taps(self) -> list[int]:
        return sorted({each.tap for each in self.products})


@dataclass(frozen=True)
class Stretch:
    """A thread takes ``length`` outputs that lie ``spacing`` apart. An *item* is the number of such a stretch.

    The length is a multiple of the windows' period. Only a filter with a stride of one is spaced, by its dilation,
    because those outputs share their inputs.
    """

    window: Sliding | Covering
    length: int = 1
    spacing: int = 1
    is_looped: bool = False  # If it is true, the code holds the fewest taps that it can, and is repeated.

    @property
    def filter(self) -> Sliding:
        return filter_of(self.window)

    @cached_property
    def items(self) -> sympy.Expr:
        return ceil_div(self.window.bins, self.length * self.spacing) * self.spacing

    @cached_property
    def outputs(self) -> range:
        """The distances of the outputs from the first one, without those that no stretch has."""
        end, bins = self.length * self.spacing, self.window.bins
        return range(0, min(end, int(bins)) if bins.is_number else end, self.spacing)

    def first_output(self, item: sympy.Expr) -> sympy.Expr:
        if self.spacing == 1:
            return item * self.length
        return FloorDiv(item, self.spacing) * self.spacing * self.length + ModularIndexing(item, 1, self.spacing)

    def origin(self, first_output: sympy.Expr) -> sympy.Expr:
        """Returns the input from which the positions of a stretch are counted."""
        return first_output * sympy.Rational(self.window.period.inputs, self.window.period.outputs)

    @cached_property
    def last_first_output(self) -> sympy.Expr:
        return sympy.expand((self.items - self.spacing) * self.length + self.spacing - 1)

    @cached_property
    def sure_outputs(self) -> int:
        """Every stretch has the outputs whose distance from its first one is less than this."""
        bins = self.window.bins
        if is_multiple(bins, self.length * self.spacing):
            return self.length * self.spacing
        return int(bins - self.last_first_output) if bins.is_number else int(self.spacing == 1)

    def may_lack(self, output: int) -> bool:
        return output >= self.sure_outputs

    @cached_property
    def blocks(self) -> list[Block]:
        """The blocks that together hold every tap. Only the loop of a strided gradient leaves taps for a second one."""
        taps, width = self.filter.taps, self.window.period.outputs
        if not self.is_looped or (repeats := taps // width) < 2:
            return [self._block(range(taps))]
        # A gradient's windows are mirrored, so its loop starts at the last taps.
        start, tap_step = ((repeats - 1) * width, -width) if isinstance(self.window, Covering) else (0, width)
        looped = self._block(range(start, start + width), repeats, tap_step)
        return [looped, *[self._block(range(repeats * width, taps))] * (taps % width > 0)]

    def _block(self, taps: range, repeats: int = 1, tap_step: int = 0) -> Block:
        products = [
            Product(output, tap.position, tap.number)
            for output in self.outputs
            for tap in self.window.regular_taps(output)
            if tap.number in taps
        ]
        size = self.window.size
        if size.is_number and self.items.is_number:  # We drop the products that lie in the padding for every thread.
            lowest = -int(self.origin(self.last_first_output)) - (repeats - 1) * self.filter.dilation
            products = [each for each in products if lowest <= each.position < int(size)]
        return Block(products, repeats, tap_step)
