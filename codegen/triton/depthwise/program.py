"""What the kernels of a depthwise filter and of its weight gradient share.

Each thread holds a patch of outputs for a few channels in its registers, together with the inputs that they read.
No product involves a tap that the filter lacks or an output that does not exist, so a NaN or an infinity in the input
spreads no further than in eager.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.target import TritonTarget
from inductor_ext.codegen.triton.depthwise.box import Box, Side
from inductor_ext.codegen.triton.depthwise.multiply_adds import Factors, MultiplyAdds
from inductor_ext.codegen.triton.depthwise.shape import DepthwisePlan, DepthwiseShape
from inductor_ext.codegen.triton.depthwise.stretch import Block, Product
from inductor_ext.codegen.triton.depthwise.tiling import Tiling
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram

Place = tuple[int, ...]
# Given the output, the position and the tap of a product, it returns the variable of its sum, its factors and its mask.
Describe = Callable[[Place, Place, Place], tuple[str, Factors, str | None]]

_LONGEST_CHAIN = 4  # One operation adds this many products. Longer chains build little faster, and can run slower.


class Turn(NamedTuple):
    """One repetition of a block of taps."""

    block: Block
    number: sympy.Expr = sympy.S.Zero


class PatchProgram(TileProgram):
    """Places a thread among the channels and the patches, and lists the products of its patch."""

    may_tune_warps = False  # A tile has one row for each thread.
    is_bound_by_arithmetic = rejects_transposes = True

    tiling: Tiling
    batch: sympy.Symbol
    first_channel: sympy.Expr
    channel: sympy.Symbol  # It holds all the channels of a thread.
    firsts: list[sympy.Symbol]  # These are the coordinates of the first output of the patch.

    def __init__(self, name: str, sources: Sequence[ir.Pointwise], shape: DepthwiseShape, plan: DepthwisePlan) -> None:
        self.name, self.sources, self.shape, self.plan = name, sources, shape, plan
        self.warps = plan.warps
        self.stretches = plan.stretches(shape)
        self.items = [stretch.items for stretch in self.stretches]
        self.outputs = list(itertools.product(*(stretch.outputs for stretch in self.stretches)))
        self.groups = ceil_div(shape.channels, plan.lanes * plan.columns)
        self.rows = plan.threads * plan.lanes
        wide = compute_dtype(sources[0].dtype)
        self.zeros = f"tl.zeros([{self.rows}, 1], {triton_type(wide)})"
        self._multiply_adds = MultiplyAdds(TritonTarget(self.device), wide)

    def large_indices(self) -> Sequence[sympy.Expr]:
        """Adds the number of threads, and the offsets of the loads that lie in the padding of each axis."""
        stride, bounds = sympy.Integer(self.shape.channels * self.shape.group_inputs), []
        for stretch in reversed(self.stretches):
            conv, size = stretch.filter, stretch.window.size
            patch = stretch.length * stretch.spacing * conv.stride
            bounds.append((size + patch + conv.taps * conv.dilation + 2 * abs(conv.padding)) * stride)
            stride *= size
        return [*super().large_indices(), self.shape.batch * self.shape.channels * sympy_product(self.items), *bounds]

    def place_channels(self, k: TileKernel, vector: sympy.Expr | str) -> None:
        lanes = self.plan.lanes
        self.first_channel = self.variable(k, "vector", vector) * lanes
        self.channel = k.index("channel", f"{k.text(self.first_channel)} + {self.tiling.vector(lanes)}")

    def place_patch(self, k: TileKernel, batch: sympy.Expr, items: Sequence[sympy.Expr]) -> None:
        self.batch = self.variable(k, "batch", batch)
        self._items = [self.variable(k, "item", item) for item in items]
        self.firsts = [k.index("first", each.first_output(item)) for each, item in zip(self.stretches, self._items)]

    def variable(self, k: TileKernel, name: str, value: sympy.Expr | str) -> sympy.Symbol:
        """Returns a variable for ``value``, even for zero, because a mask finds its loads by their variables."""
        return k.index(name, value if value != 0 else "thread * 0")

    def each_lane(self) -> list[sympy.Expr]:
        return [self.first_channel + lane for lane in range(self.plan.lanes)]

    def inputs(self, k: TileKernel, turns: Sequence[Turn], member: sympy.Expr, live: str | None = None) -> Box:
        """Returns the inputs of the patch for some taps. ``member`` picks one of the channels that a result sums."""
        shape, sides = self.shape, []
        for stretch, item, (block, number) in zip(self.stretches, self._items, turns):
            origin = stretch.origin(stretch.first_output(item)) + number * stretch.filter.dilation
            last = stretch.origin(stretch.last_first_output) + (block.repeats - 1) * stretch.filter.dilation
            sides.append(Side(k.index("origin", origin), block.positions, last))
        sides[-1] = sides[-1]._replace(chunk=self.plan.chunk)
        channels = [self.channel] if shape.group_inputs == shape.group_outputs == 1 else self.each_lane()
        leading = [[self.batch, FloorDiv(each, shape.group_outputs) * shape.group_inputs + member] for each in channels]
        return Box(self.tiling, self.sources[0], leading, sides, live)

    def add_products(self, k: TileKernel, turns: Sequence[Turn], inputs: Box, describe: Describe) -> None:
        """Adds each product of the patch to its sum. It finishes a line of inputs before it loads the next."""

        def line(products: Sequence[Product]) -> list[int]:
            return [each.position for axis, each in enumerate(products) if axis != inputs.line_axis]

        everything = itertools.product(*(turn.block.products for turn in turns))
        in_order = sorted(everything, key=lambda products: [*line(products), *(each.tap for each in products)])
        for _, of_line in itertools.groupby(in_order, line):
            chains: dict[tuple[str, str | None], list[Factors]] = {}
            for products in of_line:
                total, factors, mask = describe(*zip(*products))
                chains.setdefault((total, mask), []).append(factors)
            for start in range(0, max(map(len, chains.values())), _LONGEST_CHAIN):
                for (total, mask), chain in chains.items():
                    if part := chain[start : start + _LONGEST_CHAIN]:
                        k.line(f"{total} = {self._multiply_adds.added(total, part, mask)}")
        self.helpers = self._multiply_adds.source
