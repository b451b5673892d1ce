"""The kernel of a depthwise filter, which with transposed windows also computes the gradient of its input."""

import math
from collections.abc import Iterator

import sympy
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.triton.depthwise.box import Box, Side
from inductor_ext.codegen.triton.depthwise.program import PatchProgram, Place, Turn
from inductor_ext.codegen.triton.depthwise.tiling import Tiling
from inductor_ext.codegen.triton.tile.kernel import TileKernel, all_of


class Filtering(PatchProgram):
    """The kernel of the forward and of the input gradient. Its sources are the input, the weights and any bias."""

    @property
    def _work(self) -> list[sympy.Expr]:
        return [self.shape.batch, self.groups, *self.items, sympy.Integer(self.plan.columns)]

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self._work), self.plan.threads)

    def write(self, k: TileKernel) -> None:
        plan, count = self.plan, sympy_product(self._work)
        self.tiling = Tiling(k, plan.threads, plan.lanes)
        number = k.index("number", f"program * {plan.threads} + {self.tiling.threads()}")
        # Idle threads repeat the loads of the last one. The minimum also keeps Triton from giving a thread two rows.
        thread = k.index("thread", f"tl.minimum({number}, {k.text(count - 1)})")
        batch, group, *items, column = unravel(thread, self._work, range(len(self._work)))
        self.place_channels(k, group * plan.columns + column)
        self.place_patch(k, batch, items)
        start = self.zeros
        for bias in self.sources[2:]:
            start = k.let("bias", self.tiling.value(k.read(bias, [self.channel], {})))
        totals = {output: k.let("total", start) for output in self.outputs}
        for member in self._repetitions(k, self.shape.group_inputs):
            for turns in self._turns(k, []):
                self._add_products(k, totals, turns, member)
        self._store(k, list(totals.values()), k.below("live", number, count, plan.threads))

    def _repetitions(self, k: TileKernel, count: int) -> Iterator[sympy.Expr]:
        if count == 1:
            yield sympy.S.Zero
            return
        with k.loop(0, count, 1, is_pipelined=False) as counter:
            yield k.index("turn", f"{counter} + tl.zeros([1, 1, 1], {k.index_dtype})")

    def _turns(self, k: TileKernel, outer: list[Turn]) -> Iterator[list[Turn]]:
        """Yields each combination of the axes' blocks, from inside the loops that repeat them."""
        if len(outer) == len(self.stretches):
            yield outer
            return
        for block in self.stretches[len(outer)].blocks:
            for number in self._repetitions(k, block.repeats) if block.products else ():
                yield from self._turns(k, [*outer, Turn(block, number)])

    def _add_products(self, k: TileKernel, totals: dict[Place, str], turns: list[Turn], member: sympy.Expr) -> None:
        channels = [self.channel] if self.plan.transposes_weights else self.each_lane()
        leading = [[channel * self.shape.group_inputs + member, sympy.S.Zero] for channel in channels]
        taps = [Side(number * block.tap_step, block.taps) for block, number in turns]
        inputs, weights = self.inputs(k, turns, member), Box(self.tiling, self.sources[1], leading, taps)
        self.add_products(k, turns, inputs, lambda output, at, tap: (totals[output], (weights[tap], inputs[at]), None))

    def _store(self, k: TileKernel, totals: list[str], live: str | None) -> None:
        """Stores the whole patch as one tile, so that the code of the fused consumers is written only once."""
        lengths = [len(stretch.outputs) for stretch in self.stretches]
        width = self.shape.output_chunk(self.stretches[-1])
        lengths[-1] //= width
        index, masks = [self.batch, self.channel], [live, self.tiling.is_not_repeated(math.prod(lengths))]
        outputs = unravel(self.tiling.steps(math.prod(lengths)), list(map(sympy.Integer, lengths)), range(len(lengths)))
        for axis, (stretch, first, output) in enumerate(zip(self.stretches, self.firsts, outputs)):
            vector = width if axis == len(lengths) - 1 else 1
            place = k.index("place", first + output * stretch.spacing * vector)
            if stretch.may_lack(stretch.outputs[-1]):
                masks.append(k.let("exists", f"{place} < {k.text(stretch.window.bins)}"))
                place = k.index("place", f"tl.where({masks[-1]}, {place}, 0)")
            if vector > 1:
                place = k.index("place", f"tl.multiple_of({place}, [{width}] * 3) + {self.tiling.vector(width)}")
            index.append(place)
        k.store_at(index, self.shape.order, self.tiling.tile(totals, width), all_of(*masks))
