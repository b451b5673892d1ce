"""The direct conv1d kernels. A thread loads a window of inputs, and computes a run of neighbouring outputs from it.

No product involves a tap that the filter does not have, so a NaN or an infinity spreads no further than in eager.
"""

import math
from collections.abc import Iterator, Sequence

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv.plan import LONG_RUN, ConvPlan
from inductor_ext.codegen.triton.tile.columns import packed, unpacked
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of
from inductor_ext.codegen.triton.tile.loads import Padding


class _WindowProgram(TileProgram):
    batch: sympy.Expr
    channel: sympy.Symbol
    # This channel is in the group of ``channel``. It is one number if the whole tile is in one group.
    leader: sympy.Expr
    item: sympy.Symbol
    live: str | None
    has_channel: str | None

    def __init__(
        self, sources: Sequence[ir.Pointwise], size: Sequence[sympy.Expr], conv: Filter, plan: ConvPlan
    ) -> None:
        self.sources = sources
        self.size = size  # This is the size of the convolution's output.
        self.filter = conv
        self.plan = plan
        self.warps = plan.warps
        self.is_bound_by_arithmetic = plan.is_bound_by_arithmetic(conv)
        self.runs = ceil_div(size[2], plan.run)
        self.stores = plan.run if plan.chunk == 1 and plan.run < LONG_RUN else 1
        self.zeros = f"tl.zeros([{plan.items}, {plan.channels}], {triton_type(compute_dtype(sources[0].dtype))})"

    def large_indices(self) -> Sequence[sympy.Expr]:
        reach = self.filter.position(self.size[2] + self.plan.items * self.plan.run, self.filter.taps)
        return [*super().large_indices(), sympy_product(self.size), reach + 2 * abs(self.filter.left)]

    def place_channels(self, k: TileKernel, block: sympy.Expr) -> None:
        width = self.plan.channels
        self.channel = k.index("channel", f"{k.text(block * width)} + {k.arange(width, 1, 2)}")
        self.has_channel = k.below("has_channel", self.channel, self.size[1], width)
        self.leader = block * width if self.filter.group_outputs % width == 0 else self.channel

    def place_items(self, k: TileKernel, batch: sympy.Expr, block: sympy.Expr) -> None:
        self.batch = batch
        self.item = k.index("item", f"{k.text(block * self.plan.items)} + {k.arange(self.plan.items, 0, 2)}")
        self.live = k.below("live", self.item, self.runs, self.plan.items)

    def read_channel(self, k: TileKernel, source: ir.Pointwise, *rest: sympy.Expr | int) -> str:
        return k.read(source, [self.channel, *map(sympy.sympify, rest)], {self.channel: self.has_channel})

    def window(
        self, k: TileKernel, source: ir.Pointwise, channel: sympy.Expr, origin: sympy.Expr, distances: Sequence[int]
    ) -> dict[int, str]:
        """Loads the elements of a row at ``distances`` from ``origin``, with zeros past the ends of the row."""
        chunk, length = self.plan.chunk, source.get_size()[2]
        first = k.index("first", origin)
        column = k.index("column", f"{first} + {k.arange(chunk, 1, 2)}") if chunk > 1 else first
        aligned = math.gcd(chunk, int(sympy.sympify(length).as_coeff_Mul()[0]))
        # A load stays a vector load only if one test covers its whole chunk.
        tested = first if aligned == chunk and (sympy.expand(origin) / chunk).is_integer else column
        elements: dict[int, str] = {}
        # Chunks start as late as the alignment of the rows allows.
        phase = min(distances) // aligned * aligned % chunk
        for start in sorted({(distance - phase) // chunk * chunk + phase for distance in distances}):
            tests = [f"({tested} >= {-start})"] * (start < 0) + [f"({tested} < {k.text(length - start)})"]
            inside = k.let("inside", " & ".join([*filter(None, [self.live]), *tests]))
            masks = {column: inside, self.channel: self.has_channel} | dict.fromkeys(self.batch.free_symbols, self.live)
            value = k.read(source, [self.batch, channel, column + start], masks, Padding(inside, 0.0))
            loaded = k.let("loaded", k.broadcast(value, [self.plan.items, chunk * self.plan.channels]))
            elements |= enumerate(unpacked(k, loaded, self.plan.items, chunk), start)
        return elements

    def distance(self, output: int, tap: int) -> int:
        return int(self.filter.position(output, tap))

    def inputs(self, k: TileKernel, channel: sympy.Expr, first_tap: sympy.Expr, taps: int) -> dict[int, str]:
        origin = self.item * self.plan.run * self.filter.stride + first_tap * self.filter.dilation
        distances = [self.distance(output, tap) for output in range(self.plan.run) for tap in range(taps)]
        return self.window(k, self.sources[0], channel, origin, distances)


class Conv(_WindowProgram):
    """The forward kernel. Its sources are the input, the weight and, if there is one, the bias."""

    name = "conv1d"

    @property
    def _grid(self) -> list[sympy.Expr]:
        """With chunked loads, a tile goes on into the next row, so that short rows leave no lanes idle."""
        if self.plan.chunk > 1:
            return [ceil_div(self.size[0] * self.size[1] * self.runs, self.plan.items)]
        return [self.size[0], ceil_div(self.runs, self.plan.items), ceil_div(self.size[1], self.plan.channels)]

    def programs(self) -> sympy.Expr:
        return sympy_product(self._grid)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), self.size[0] * self.size[1] * self.runs * self.plan.run]

    def write(self, k: TileKernel) -> None:
        self._place(k)
        _, weight, *bias = self.sources
        start = "".join(f" + {self.read_channel(k, each)}" for each in bias)
        totals = [k.let("total", self.zeros + start) for _ in range(self.plan.run)]
        for member in range(self.filter.group_inputs):
            channel = self.filter.input_channel(self.leader, member, self.size[1])
            for first_tap, count in self._tap_blocks(k):
                inputs = self.inputs(k, channel, first_tap, count)
                for tap in range(count):
                    factor = self.read_channel(k, weight, member, first_tap + tap)
                    for output, total in enumerate(totals):
                        k.line(f"{total} += {factor} * {inputs[self.distance(output, tap)]}")
        self._store(k, totals)

    def _place(self, k: TileKernel) -> None:
        if self.plan.chunk == 1:
            batch, block, channels = self._blocks = unravel(k.index("block", "program"), self._grid, range(3))
            self.place_channels(k, channels)
            self.place_items(k, batch, block)
            return
        work = [*self.size[:2], self.runs]
        flat = k.index("flat", f"program * {self.plan.items} + {k.arange(self.plan.items, 0, 2)}")
        self.live = self.has_channel = k.below("live", flat, sympy_product(work), self.plan.items)
        self.batch, channel, item = unravel(flat, work, range(3))
        self.channel = k.index("channel", channel if channel != 0 else f"{flat} * 0")
        self.item = k.index("item", item if item != 0 else f"{flat} * 0")
        self.leader = self.channel

    def _tap_blocks(self, k: TileKernel) -> Iterator[tuple[sympy.Expr, int]]:
        size, taps = self.plan.taps, self.filter.taps
        looped = taps // size if taps > size else 0
        if looped:
            with k.loop(0, looped, 1) as counter:
                yield k.index("block", f"{counter} + tl.zeros([1, 1], {k.index_dtype})") * size, size
        if rest := taps - looped * size:
            yield sympy.Integer(looped * size), rest

    def _store(self, k: TileKernel, totals: list[str]) -> None:
        plan, length = self.plan, self.size[2]
        if plan.chunk == 1 and plan.run > 1 and k.output_node.get_stride()[2] == 1:
            self._store_together(k, totals, position_axis=1)
            return
        # Separate stores would repeat the code of the fused consumers for each output.
        if plan.chunk == 1 and plan.run >= LONG_RUN and k.epilogue:
            self._store_together(k, totals, position_axis=0)
            return
        if plan.chunk > 1:
            pieces = [(k.arange(plan.run, 1, 2), k.let("result", packed(totals, [plan.items])))]
        else:
            pieces = [(str(output), total) for output, total in enumerate(totals)]
        for within, value in pieces:
            position = k.index("position", f"{self.item} * {plan.run} + {within}")
            offset = k.offset([self.batch, self.channel, position])
            k.store_tile(offset, [value], self.live, self.has_channel, k.below("exists", position, length, plan.run))

    def _store_together(self, k: TileKernel, totals: list[str], position_axis: int) -> None:
        """Stores all the runs as one tile, whose other axis is the channels."""
        plan, width = self.plan, self.plan.items * self.plan.run
        order, shape = ([1, 0, 2], [plan.channels, width]) if position_axis else ([0, 2, 1], [width, plan.channels])
        rows = k.let("rows", f"tl.reshape(tl.permute({packed(totals, [plan.items, plan.channels])}, {order}), {shape})")
        _, block, channels = self._blocks
        lanes = k.arange(plan.channels, 1 - position_axis, 2)
        channel = k.index("channel", f"{k.text(channels * plan.channels)} + {lanes}")
        position = k.index("position", f"{k.text(block * width)} + {k.arange(width, position_axis, 2)}")
        has_channel = k.below("has_channel", channel, self.size[1], plan.channels)
        exists = k.below("exists", position, self.size[2], width)
        k.store_tile(k.offset([self.batch, channel, position]), [rows], has_channel, exists)


class WeightGradient(_WindowProgram):
    """Sums the gradients of the weight and the bias, in a fixed order.

    Its sources are the input and the gradient, each with a channel for every pair of an output and an input channel.
    Its output has one sum for each part, channel and tap. A further column after the taps holds the bias's sum.
    """

    name = "conv1d weight gradient"

    def programs(self) -> sympy.Expr:
        return self.plan.parts * ceil_div(self.size[1], self.plan.channels)

    def write(self, k: TileKernel) -> None:
        plan, taps = self.plan, self.filter.taps
        grid = [sympy.Integer(plan.parts), ceil_div(self.size[1], plan.channels)]
        part, channels = unravel(k.index("block", "program"), grid, range(2))
        self.place_channels(k, channels)
        totals = [k.let("total", self.zeros) for _ in range(taps + 1)]
        steps = [self.size[0], ceil_div(self.runs, plan.items)]
        with k.loop(part, sympy_product(steps), plan.parts) as counter:
            self.place_items(k, *unravel(k.index("counter", f"{counter} + program * 0"), steps, range(2)))
            first = self.item * plan.run
            grads = self.window(k, self.sources[1], self.channel, first, range(plan.run))
            inputs = self.inputs(k, self.channel, sympy.S.Zero, taps)
            for output in range(plan.run):
                # Past the end of a row the gradient is zero, but the input may be infinite, so the product is masked.
                exists = all_of(self.live, k.below("exists", first + output, self.size[2], plan.run))
                for tap, total in enumerate(totals[:-1]):
                    k.add_where(exists, total, f"{grads[output]} * {inputs[self.distance(output, tap)]}")
                k.line(f"{totals[-1]} += {grads[output]}")
        for tap, total in enumerate(totals):
            value = f"tl.sum({total}, 0, keep_dims=True)"
            k.store_tile(k.offset([part, self.channel, sympy.Integer(tap)]), [value], self.has_channel)
