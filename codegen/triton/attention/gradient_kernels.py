"""The gradient kernels of attention.

Each of them computes the scores again, tile by tile, and runs formulas from the program's own backward on them. One
program owns each element of a result, so no kernel needs atomics, and every run gives the same bits.
"""

from collections.abc import Sequence

import sympy
from torch._inductor.utils import sympy_product
from torch.utils._sympy.functions import FloorDiv

from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.common.attention import DELTA, GRADIENT, SCORE, Work, outweighs_hidden_keys
from inductor_ext.codegen.common.formula import Dim
from inductor_ext.codegen.triton.attention.plan import AttentionPlan, summed_lanes
from inductor_ext.codegen.triton.attention.program import AttentionProgram
from inductor_ext.codegen.triton.attention.tiles import Inputs, Lanes, Place, Tiles
from inductor_ext.codegen.triton.attention.walk import WalkProgram
from inductor_ext.codegen.triton.tile.kernel import TileKernel


class Products(WalkProgram):
    """Computes products that sum over the keys, as the queries' gradient does, or that sum over the queries."""

    def write(self, k: TileKernel) -> None:
        results = self.work.weighted
        self.hold(k, [each.term for each in results])
        if self.work.output:
            self._compute_delta()
        sums = list(map(self.new_sums, results))
        for step in self.steps(self.runs(self._may_skip()) if results else []):
            for result, totals in zip(results, sums):
                self.weigh(step, result, totals)
        for result, totals in zip(results, sums):
            self.store_chunks(result, totals)

    def _compute_delta(self) -> None:
        assert self.work.output and self.work.gradients
        matrices = (self.work.output, self.work.gradients.of_rows)
        chunks = zip(*(self.held.load(each, self.place, self.plan.held) for each in matrices), strict=True)
        delta = self.k.let("delta", " + ".join(f"tl.sum({output} * {gradient}, 1)" for output, gradient in chunks))
        self.held.give(DELTA, f"{delta}[:, None]")
        is_first = (
            self.k.let("is_first", f"{self.k.text(self.origin.point[self.part])} == 0") if self.plan.parts > 1 else None
        )
        self.store(
            self.k, self.work.results[-1], f"{delta}[:, None]", self.place | Place({}, {sympy.Dummy(): is_first})
        )

    def _may_skip(self) -> str | None:
        """Returns a scalar that says whether the hidden blocks have a weight of zero in each row that we walk."""
        if not self.work.top:
            return None
        holds = self.held.compute(outweighs_hidden_keys(self.work.top), [self.plan.held, 1])
        holds = f"tl.where({self.place.inside}, {holds}, True)" if self.place.inside else holds
        return self.k.let("may_skip", f"tl.min({holds}.to(tl.int32)) != 0")


class Sum(AttentionProgram):
    """Sums a formula over the axes that its result lacks, which gives the gradient of a bias or of a scale.

    Along the queries and along the keys, the lanes span the axes that the result keeps, or else the others. One loop
    runs over all that is summed, apart from the lanes, which are summed after it.
    """

    def __init__(self, work: Work, inputs: Inputs, plan: AttentionPlan) -> None:
        super().__init__(work, inputs, plan)
        self._kept = {axis for dim in work.results[0].dims for axis in dim}
        self._lanes = [summed_lanes(axes, self._kept, inputs.sizes) for axes in (work.queries, work.keys)]
        self._widths = [plan.held, plan.walked]
        self._is_summed = [self._kept.isdisjoint(axes) for axes in self._lanes]
        others = [axis for axis in (*work.rows, *work.keys) if not any(axis in axes for axes in self._lanes)]
        self.outer = (self.part, *(axis for axis in others if axis in self._kept))
        self._looped: Dim = tuple(axis for axis in others if axis not in self._kept)
        counts = [ceil_div(inputs.extent(axes), width) for axes, width in zip(self._lanes, self._widths)]
        self.blocks = [sympy.S.One if is_summed else count for count, is_summed in zip(counts, self._is_summed)]
        self._steps = [count if is_summed else sympy.S.One for count, is_summed in zip(counts, self._is_summed)]

    def write(self, k: TileKernel) -> None:
        (result,), (tiles, blocks) = self.work.results, self.begin(k)
        lanes = [Lanes(k, self.inputs, axes, width) for axes, width in zip(self._lanes, self._widths)]
        tiles = self._at(tiles, lanes, [None if summed else each for each, summed in zip(blocks, self._is_summed)])
        tiles.compute_ahead([result.term])
        k.line(f"total = tl.zeros({self._widths}, tl.float32)")
        sizes = [*(self.inputs.sizes[axis] for axis in self._looped), *self._steps]
        count, part = sympy_product(sizes), tiles.place.point[self.part]
        start, stop = (FloorDiv(count * share, self.plan.parts) for share in (part, part + 1))
        with k.loop(start, stop, 1) as counter:
            *point, row_block, key_block = unravel(k.index("number", counter), sizes, range(len(sizes)))
            pairs = zip((row_block, key_block), blocks, self._is_summed)
            inner = tiles.within(Place(dict(zip(self._looped, point))))
            inner = self._at(inner, lanes, [walked if is_summed else held for walked, held, is_summed in pairs])
            k.add_where(
                inner.place.inside if any(self._is_summed) else None, "total", inner.compute(result.term, self._widths)
            )
        value = "total"
        for dim in (1, 0):
            value = f"tl.sum({value}, {dim}, keep_dims=True)" if self._is_summed[dim] else value
        self.store(k, result, value, tiles.place)

    def _at(self, outer: Tiles, lanes: Sequence[Lanes], blocks: Sequence[sympy.Expr | None]) -> Tiles:
        """Returns the tiles at the blocks that are given, with each matrix and each product that they decide."""
        down = [each.at(block, 0) if block is not None else None for each, block in zip(lanes, blocks)]
        across = lanes[1].at(blocks[1], 1) if blocks[1] is not None else Place()
        tiles = outer.within((down[0] or Place()) | across)
        scalars = Place(outer.place.point)
        for term, product in ((SCORE, self.work.scores), (GRADIENT, self.work.gradients)):
            if not product:
                continue
            operands = [
                tiles.operand(matrix, product.precision, scalars | place, width)
                for matrix, place, width in zip((product.of_rows, product.of_keys), down, self._widths)
                if place and matrix.element.axes <= {matrix.feature, *scalars.point, *place.point}
            ]
            if len(operands) == 2:
                tiles.give(term, tiles.dot_products(product, operands[0], operands[1], keys_first=False))
        return tiles
