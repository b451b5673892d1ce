"""The conv1d kernel that loads whole vectors even if the rows have an odd or a symbolic length.

Such a row may start anywhere in a vector. So its work is *shifted*: the first run starts at the aligned address before
the row, and the few outputs that lie outside the row are dropped.
"""

from collections.abc import Sequence

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv.kernels import Conv
from inductor_ext.codegen.triton.conv.plan import ConvPlan
from inductor_ext.codegen.triton.tile.columns import packed, unpacked
from inductor_ext.codegen.triton.tile.kernel import TileKernel, all_of
from inductor_ext.codegen.triton.tile.loads import Padding


class ShiftedConv(Conv):
    """A depthwise filter whose loads are aligned. Its stores are too, if it keeps the length of the rows.

    A load may take elements of the neighbouring rows, so the input must be an expression that is valid there.
    """

    def __init__(
        self, sources: Sequence[ir.Pointwise], size: Sequence[sympy.Expr], conv: Filter, plan: ConvPlan
    ) -> None:
        super().__init__(sources, size, conv, plan)
        self._input_length = sources[0].get_size()[2]
        keeps_length = V.graph.sizevars.statically_known_equals(self._input_length, size[2])
        self._has_aligned_stores = conv.stride == 1 and keeps_length
        self.runs = ceil_div(size[2] + (plan.chunk - 1) // conv.stride, plan.run)
        self.stores = 1 + self._has_aligned_stores

    def _place(self, k: TileKernel) -> None:
        super()._place(k)
        plan, stride = self.plan, self.filter.stride
        # A mask finds its loads by their variables, so the batch needs a variable of its own.
        self.batch = k.index("batch", self.batch if self.batch != 0 else f"{self.item} * 0")
        self._row = sympy.expand((self.batch * self.size[1] + self.channel) * self._input_length)
        row = k.let("row", self._row)
        self._origin = k.index("origin", f"{row} // {plan.chunk} * {plan.chunk} + {self.item} * {plan.run * stride}")
        self._first = k.let("first", f"{self.item} * {plan.run} - {row} % {plan.chunk} // {stride}")
        # Outputs lie a stride apart, so the first one may read from a little past the aligned origin.
        self._phase = k.let("phase", f"{row} % {plan.chunk} % {stride}")

    def inputs(self, k: TileKernel, channel: sympy.Expr, first_tap: sympy.Expr, taps: int) -> dict[int, str]:
        assert first_tap == 0, "a shifted kernel has no loop over its taps"
        stride, phases = self.filter.stride, range(min(self.filter.stride, self.plan.chunk))
        distances = {self.distance(output, tap) for output in range(self.plan.run) for tap in range(taps)}
        loaded, inputs = self._vectors(k, {distance + phase for distance in distances for phase in phases}), {}
        position = k.let("position", f"{self._first} * {stride}")
        for distance in sorted(distances):
            value = loaded[distance]
            for phase in phases[1:]:
                value = f"tl.where({self._phase} == {phase}, {loaded[distance + phase]}, {value})"
            inside = f"({position} >= {-distance}) & ({position} < {k.text(self._input_length - distance)})"
            inputs[distance] = k.let("padded", Padding(inside, 0.0).applied(value))
        return inputs

    def _vectors(self, k: TileKernel, distances: set[int]) -> dict[int, str]:
        """Loads the aligned vectors that hold the elements at ``distances`` from the origin, if they touch the row."""
        items, chunk = self.plan.items, self.plan.chunk
        elements: dict[int, str] = {}
        column = k.index("column", f"{self._origin} + {k.arange(chunk, 1, 2)}")
        position = k.let("position", self._origin - self._row)
        for start in sorted({distance // chunk * chunk for distance in distances}):
            end = k.text(self._input_length - start)
            touches = k.let("touches", f"({position} > {-start - chunk}) & ({position} < {end})")
            masks = {self.batch: self.live, self.channel: self.live, column: all_of(self.live, touches)}
            # The start of the row cancels in each address, and Triton then sees that the rest is aligned.
            value = k.read(self.sources[0], [self.batch, self.channel, column + start - self._row], masks)
            loaded = k.let("loaded", k.broadcast(value, [items, chunk]))
            elements |= enumerate(unpacked(k, loaded, items, chunk), start)
        return elements

    def _store(self, k: TileKernel, totals: list[str]) -> None:
        plan, length = self.plan, self.size[2]
        result, within = k.let("result", packed(totals, [plan.items])), k.arange(plan.run, 1, 2)
        position, end = k.let("position", f"{self._first} + {within}"), k.text(length)
        exists = k.let("exists", f"({position} >= 0) & ({position} < {end})")
        if not self._has_aligned_stores:
            row = k.text(k.offset([self.batch, self.channel, sympy.S.Zero]))
            k.store_tile(f"{row} + {position}", [result], self.live, exists)
            return
        # A store stays a vector store only if one test covers its whole vector. So a second store takes the vectors
        # that the row shares with its neighbours, one element at a time.
        head = k.let("head", f"{self._first} + {within} // {plan.chunk} * {plan.chunk}")
        whole = k.let("whole", f"({head} >= 0) & ({head} + {plan.chunk} <= {end})")
        for mask in (whole, k.let("is_at_end", f"~{whole} & {exists}")):
            k.store_tile(f"{self._origin} + {within}", [result], self.live, mask)
