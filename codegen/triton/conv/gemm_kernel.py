"""A dense convolution as an implicit matrix product, which gathers its right operand from the input as it goes."""

from collections.abc import Sequence

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type

from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv.plan import GemmPlan
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of


class ImplicitGemm(TileProgram):
    """Its sources are the input, the weight and, if there is one, the bias. A tile is channels by positions."""

    name = "conv1d as a matrix product"

    def __init__(
        self,
        sources: Sequence[ir.Pointwise],
        size: Sequence[sympy.Expr],
        conv: Filter,
        plan: GemmPlan,
    ) -> None:
        self.sources = sources
        self.warps, self.stages = plan.warps, plan.stages
        self._size = size
        self._filter = conv
        self.plan = plan
        groups, blocks = size[1] / conv.group_outputs, ceil_div(conv.group_outputs, plan.channels)
        self._grid = [size[0], groups, ceil_div(size[2], plan.positions), blocks]

    def programs(self) -> sympy.Expr:
        return sympy_product(self._grid)

    def large_indices(self) -> Sequence[sympy.Expr]:
        reach = self._filter.position(self._size[2] + self.plan.positions, self._filter.taps)
        return [*super().large_indices(), reach + 2 * abs(self._filter.left)]

    def write(self, k: TileKernel) -> None:
        (x, weight, *bias), conv, plan = self.sources, self._filter, self.plan
        batch, group, block, rows = unravel(k.index("block", "program"), self._grid, range(4))
        row = k.index("row", f"{k.text(rows * plan.channels)} + {k.arange(plan.channels, 0, 2)}")
        position = k.index("position", f"{k.text(block * plan.positions)} + {k.arange(plan.positions, 1, 2)}")
        has_row = k.below("has_row", row, sympy.Integer(conv.group_outputs), plan.channels)
        channel = group * conv.group_outputs + row
        k.line(f"total = tl.zeros([{plan.channels}, {plan.positions}], tl.float32)")
        with k.loop(0, conv.terms, plan.terms) as offset:
            across, has_across, (member, tap) = self._terms(k, offset, axis=1)
            factors = k.read(weight, [channel, member, tap], {row: has_row, across: has_across})
            factors = self._operand(k, factors, has_across, [plan.channels, plan.terms])
            down, has_down, (member, tap) = self._terms(k, offset, axis=0)
            shifted = k.index("column", conv.position(position, tap) + conv.left)
            tests = [f"({shifted} >= {conv.left})"] * (conv.left > 0)
            tests.append(f"({shifted} < {k.text(x.get_size()[2] + conv.left)})")
            inside = k.let("inside", " & ".join([*filter(None, [has_down]), *tests]))
            index = [batch, group * conv.group_inputs + member, shifted - conv.left]
            inputs = k.read(x, index, {shifted: inside, down: has_down})
            inputs = self._operand(k, inputs, inside, [plan.terms, plan.positions])
            k.line(f"total = tl.dot({factors}, {inputs}, total)")
        result = " + ".join(["total", *(k.read(each, [channel], {row: has_row}) for each in bias)])
        exists = k.below("exists", position, self._size[2], plan.positions)
        k.store_tile(k.offset([batch, channel, position]), [result], all_of(has_row, exists))

    def _terms(self, k: TileKernel, offset: str, axis: int) -> tuple[sympy.Symbol, str | None, list[sympy.Expr]]:
        """Returns a block of the summed dimension, its mask, and the input channel and tap of each of its elements."""
        term = k.index("inner", f"{offset} + {k.arange(self.plan.terms, axis, 2)}")
        sizes = [sympy.Integer(self._filter.group_inputs), sympy.Integer(self._filter.taps)]
        mask = k.below("has_term", term, sympy_product(sizes), self.plan.terms)
        return term, mask, unravel(term, sizes, range(2))

    def _operand(self, k: TileKernel, value: str, mask: str | None, shape: list[int]) -> str:
        narrow = f"{value}.to({triton_type(self.sources[0].dtype)})"
        zeroed = f"tl.where({mask}, {narrow}, 0.0)" if mask else narrow
        return k.let("operand", k.broadcast(zeroed, shape))
