"""The two kernels that sum the gradients of a depthwise filter's weights and bias, in a fixed order."""

import itertools
import math
import operator
from collections.abc import Sequence

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type

from inductor_ext.codegen.common.arithmetic import ceil_div, ceil_pow2, floor_pow2, unravel
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.triton.depthwise.box import Box, Side
from inductor_ext.codegen.triton.depthwise.program import PatchProgram, Place, Turn
from inductor_ext.codegen.triton.depthwise.stretch import Block
from inductor_ext.codegen.triton.depthwise.tiling import Tiling
from inductor_ext.codegen.triton.tile.columns import packed
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram
from inductor_ext.codegen.triton.tile.loads import Padding

_SUMMED_AT_ONCE = 8192  # A program that adds up parts holds this many sums.


class WeightGradient(PatchProgram):
    """Sums the gradients of the weights and the bias in parts. Its sources are the input and the result's gradient.

    A *slot* is the threads of a program that take the same patch. Each slot walks over patches, with a sum for each tap
    in its registers. The dimensions of the output are the part, the turn along each axis, the channel and the sum. The
    last sum is that of the bias.
    """

    @property
    def _blocks(self) -> list[Block]:
        return [stretch.blocks[0] for stretch in self.stretches]

    @property
    def written_taps(self) -> list[int]:
        """The number of taps along each axis for which one thread keeps sums."""
        return [each.filter.taps // each.blocks[0].repeats for each in self.stretches]

    @property
    def _grid(self) -> list[sympy.Expr]:
        return [sympy.Integer(self.plan.parts), self.groups, *(sympy.Integer(each.repeats) for each in self._blocks)]

    @property
    def result_size(self) -> list[sympy.Expr]:
        parts, _, *turns = self._grid
        sums = math.prod(self.written_taps) + 1
        return [parts, *turns, sympy.Integer(self.shape.channels), sympy.Integer(sums)]

    def programs(self) -> sympy.Expr:
        return sympy_product(self._grid)

    def write(self, k: TileKernel) -> None:
        plan, work = self.plan, [self.shape.batch, *self.items]
        slots, vectors = plan.threads // plan.columns, self.shape.channels // plan.lanes
        part, group, *numbers = unravel(k.index("block", "program"), self._grid, range(len(self._grid)))
        self.tiling = Tiling(k, plan.threads, plan.lanes)
        thread = k.index("thread", f"tl.minimum({self.tiling.threads()}, {plan.threads - 1})")
        self.place_channels(k, f"tl.minimum({k.text(group * plan.columns)} + {thread} % {plan.columns}, {vectors - 1})")
        sums = {tap: k.let("total", self.zeros) for tap in itertools.product(*map(range, self.written_taps))}
        bias = k.let("total", self.zeros)
        with k.loop(part * slots, sympy_product(work), plan.parts * slots, is_pipelined=False) as counter:
            patch = k.index("patch", f"{counter} + {thread} // {plan.columns}")
            if live := k.below("live", patch, sympy_product(work), slots):
                patch = k.index("patch", f"tl.minimum({patch}, {k.text(sympy_product(work) - 1)})")
            batch, *items = unravel(patch, work, range(len(work)))
            self.place_patch(k, batch, items)
            self._add_patch(k, sums, bias, list(map(Turn, self._blocks, numbers)), live)
        self._store(k, [*sums.values(), bias], [part, *numbers], group)

    def _add_patch(self, k: TileKernel, sums: dict[Place, str], bias: str, turns: list[Turn], live: str | None) -> None:
        sides = [Side(first, each.outputs, each.last_first_output) for first, each in zip(self.firsts, self.stretches)]
        sides[-1] = sides[-1]._replace(chunk=self.shape.output_chunk(self.stretches[-1]))
        grads = Box(self.tiling, self.sources[1], [[self.batch, self.channel]], sides, live)
        if all(turn.block.products for turn in turns):
            inputs = self.inputs(k, turns, sympy.S.Zero, live)
            # Past the end of an axis the gradient is zero, but the input may be infinite, so the product is masked.
            masks = {output: self._exists(k, output) for output in self.outputs}
            self.add_products(k, turns, inputs, lambda out, at, tap: (sums[tap], (grads[out], inputs[at]), masks[out]))
        for output in self.outputs:
            k.line(f"{bias} += {grads[output]}")

    def _exists(self, k: TileKernel, output: Place) -> str | None:
        tests = [
            f"({first} < {k.text(stretch.window.bins - distance)})"
            for stretch, first, distance in zip(self.stretches, self.firsts, output)
            if stretch.may_lack(distance)
        ]
        return k.condition("exists", self.tiling.value(" & ".join(tests))) if tests else None

    def _store(self, k: TileKernel, sums: list[str], leading: list[sympy.Expr], group: sympy.Expr) -> None:
        width, padded = self.plan.columns * self.plan.lanes, ceil_pow2(len(sums))
        joined = packed(sums + sums[-1:] * (padded - len(sums)), [self.rows])
        total = k.let("result", f"tl.sum(tl.reshape({joined}, [{self.rows // width}, {width}, {padded}]), 0)")
        channel = k.index("channel", f"{k.text(group * width)} + {k.arange(width, 0, 2)}")
        number = k.index("number", k.arange(padded, 1, 2))
        has_channel = k.below("has_channel", channel, sympy.Integer(self.shape.channels), width)
        exists = k.below("exists", number, sympy.Integer(len(sums)), padded)
        k.store_tile(k.offset([*leading, channel, number]), [total], has_channel, exists)


class SumOfParts(TileProgram):
    """Adds up the parts that ``WeightGradient`` wrote. Its outputs are the gradients of the weights and of the bias."""

    name = "depthwise weight gradient, sum of parts"
    warps = 8

    def __init__(self, parts: ir.Pointwise, written_taps: Sequence[int]) -> None:
        self.sources, self._written_taps = [parts], list(map(sympy.Integer, written_taps))
        self._parts, *self._part_size = parts.get_size()
        self._count = sympy_product(self._part_size)
        # The tile is narrow enough to give every multiprocessor a program, and its rows are still whole sectors.
        self._width = min(max(floor_pow2(int(self._count) // multiprocessors_of(parts)), 8), 64)
        self._height = min(ceil_pow2(int(self._parts)), _SUMMED_AT_ONCE // self._width)

    def programs(self) -> sympy.Expr:
        return ceil_div(self._count, self._width)

    def write(self, k: TileKernel) -> None:
        parts, width, height = self.sources[0], self._width, self._height
        entry = k.index("entry", f"program * {width} + {k.arange(width, 1, 2)}")
        live = k.below("live", entry, self._count, width)
        *turns, channel, number = place = unravel(entry, self._part_size, range(len(self._part_size)))
        total = k.let("total", f"tl.zeros([{height}, {width}], {triton_type(parts.dtype)})")
        with k.loop(0, self._parts, height) as counter:
            part = k.index("number", f"{counter} + {k.arange(height, 0, 2)}")
            exists = k.below("exists", part, self._parts, height)
            k.line(f"{total} += {k.read(parts, [part, *place], {part: exists, entry: live}, Padding(exists, 0.0))}")
        result, taps = k.let("result", f"tl.sum({total}, 0, keep_dims=True)"), sympy_product(self._written_taps)
        # Along each axis either the turn or the written tap is zero.
        tap = map(operator.add, turns, unravel(number, self._written_taps, range(len(turns))))
        is_weight = k.let("is_weight", f"{k.text(number)} < {taps}")
        k.store_tile(k.offset([channel, sympy.S.Zero, *tap]), [result], live, is_weight)
        is_first_turn = k.let("is_first_turn", f"{entry} < {sympy_product(self._part_size[-2:])}")
        k.store_other(0, [channel], result, is_first_turn, f"~{is_weight}")
