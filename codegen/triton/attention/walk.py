"""The base of the kernels that hold a block of queries and walk along the keys, or the other way round."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy
from torch.utils._sympy.functions import FloorDiv

from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.attention import GRADIENT, SCORE, Kind, Matrix, Precision, Product, Result, Work
from inductor_ext.codegen.common.formula import Dim, Term
from inductor_ext.codegen.triton.attention.plan import AttentionPlan
from inductor_ext.codegen.triton.attention.program import AttentionProgram
from inductor_ext.codegen.triton.attention.tiles import Inputs, Lanes, Pieces, Place, Tiles
from inductor_ext.codegen.triton.tile.kernel import TileKernel

_ZERO = sympy.S.Zero


class Run(NamedTuple):
    """The blocks from ``start`` to ``end``, without those in the ``gap``. One loop walks them."""

    start: sympy.Expr
    end: sympy.Expr
    gap: tuple[sympy.Expr, sympy.Expr] | None = None
    is_clear: bool = False  # Whether its blocks are whole, and no mask changes them.
    is_pipelined: bool = True


class Step(NamedTuple):
    """One block of a walk."""

    tiles: Tiles  # Here the block lies along the second dimension, as in a tile of the score space.
    place: Place  # Here it lies along the first, as in a tile of a matrix.
    inside: str | None  # This masks the columns past the end, in a tile of the score space.


class WalkProgram(AttentionProgram):
    """A tile of the score space has the held block along its first dimension, and the walked block along its second."""

    def __init__(self, work: Work, inputs: Inputs, plan: AttentionPlan) -> None:
        super().__init__(work, inputs, plan)
        self.holds_keys = work.kind is Kind.OVER_QUERIES
        queries = (*work.groups, *work.queries) if plan.packs_groups else work.queries
        self.held_axes, self.walked_axes = (work.keys, queries) if self.holds_keys else (queries, work.keys)
        # The walk along the queries takes each block once for each position along these axes.
        self.repeated: Dim = work.groups if self.holds_keys and not plan.packs_groups else ()
        self.outer = (*(axis for axis in work.rows if axis not in (*queries, *self.repeated)), self.part)
        self.blocks = [ceil_div(inputs.extent(self.held_axes), plan.held)]
        self.shape = [plan.held, plan.walked]

    def hold(self, k: TileKernel, terms: Sequence[Term]) -> None:
        """Loads the held matrices, and computes all of ``terms`` that is the same in each step."""
        tiles, (block,) = self.begin(k)
        if self.work.spans and not self.holds_keys:
            block = k.index("block", self.blocks[0] - 1 - block)  # Under a causal mask, the longest walks start first.
        self.k, self.origin = k, tiles.place
        self.walked = Lanes(k, self.inputs, self.walked_axes, self.plan.walked)
        self.place = self.origin | Lanes(k, self.inputs, self.held_axes, self.plan.held).at(block, 0)
        self.held = tiles.within(self.place | self.walked.in_every_block(1))
        for product in self.work.products if self.work.weighted else ():
            self.held.operand(self._matrices_of(product)[0], product.precision, self.place, self.plan.held)
        self.held.compute_ahead(terms)
        self._terms = terms

    def new_sums(self, result: Result) -> list[str]:
        """Returns a variable for each chunk of a result that is a matrix product."""
        assert result.matrix
        chunks = self.held.chunks(result.matrix.feature)
        return [self.k.let("weighted", f"tl.zeros([{self.plan.held}, {width}], tl.float32)") for width, _ in chunks]

    def runs(self, skips: str | None = None) -> list[Run]:
        """Returns the runs of all blocks that count. If the scalar ``skips`` is false, the hidden blocks count too."""
        k, spans, lanes = self.k, self.work.spans, self.walked
        if not spans:
            whole = FloorDiv(lanes.length, lanes.width)
            return [Run(_ZERO, whole, is_clear=True), Run(whole, lanes.blocks, is_pipelined=False)]
        length, width = k.text(lanes.length), lanes.width
        first, end, unchanged = (self.held.compute(each, [self.plan.held, 1]) for each in spans[:3])
        is_clear = k.let("is_clear", f"{unchanged} == {end} - {first}")

        def over_rows(function: str, value: str, idle: str) -> str:
            inside = self.place.inside
            return f"tl.{function}(tl.where({inside}, {value}, {idle}))" if inside else f"tl.{function}({value})"

        start = k.let("begin", f"{over_rows('min', first, length)} // {width}")
        stop = k.let("end", f"tl.maximum(tl.cdiv({over_rows('max', end, '0')}, {width}), {start})")
        if skips:
            start = k.let("begin", f"tl.where({skips}, {start}, 0)")
            stop = k.let("end", f"tl.where({skips}, {stop}, {k.text(lanes.blocks)})")
        latest_first = over_rows("max", f"tl.where({is_clear}, {first}, {length})", "0")
        earliest_end = over_rows("min", end, length)
        clear_start = k.index("clear_begin", f"tl.minimum(tl.cdiv({latest_first}, {width}), {stop})")
        clear_end = k.index("clear_end", f"tl.maximum({earliest_end} // {width}, {clear_start})")
        edges = Run(k.index("begin", start), k.index("end", stop), gap=(clear_start, clear_end))
        return [Run(clear_start, clear_end, is_clear=True), edges]

    def steps(self, runs: Sequence[Run]) -> Iterator[Step]:
        """Opens a loop for each run, and yields once inside each loop."""
        for run in runs:
            for block, repeat in self._loop(run):
                across, down = (repeat | self.walked.at(block, dim, run.is_clear) for dim in (1, 0))
                step = Step(self.held.within(across), self.origin | down, across.inside)
                if run.is_clear and self.work.spans:
                    for mask, value in self.work.spans.neutral:
                        step.tiles.assume(mask, value)
                if self._loads_sides_first(run):
                    step.tiles.compute_ahead(self._terms)
                for term, product in ((SCORE, self.work.scores), (GRADIENT, self.work.gradients)):
                    if product:
                        held, walked = self._matrices_of(product)
                        first = step.tiles.operand(held, product.precision, self.place, self.plan.held)
                        second = self.walked_operand(step, walked, product.precision)
                        of_rows, of_keys = (second, first) if self.holds_keys else (first, second)
                        step.tiles.give(term, step.tiles.dot_products(product, of_rows, of_keys, self.holds_keys))
                yield step

    def walked_operand(self, step: Step, matrix: Matrix, precision: Precision) -> list[Pieces]:
        return step.tiles.operand(matrix, precision, step.place, self.plan.walked)

    def weigh(self, step: Step, result: Result, sums: Sequence[str], decay: str | None = None) -> None:
        """Adds the product of the result's term and its matrix to ``sums``, which are first scaled by ``decay``."""
        assert result.matrix and result.precision
        weights = step.tiles.compute(result.term, self.shape)
        if step.inside:
            weights = self.k.let("weights", f"tl.where({step.inside}, {weights}, 0.0)")
        pieces = step.tiles.cut(weights, result.precision.dtype, result.precision.pieces)
        for total, chunk in zip(sums, self.walked_operand(step, result.matrix, result.precision), strict=True):
            step.tiles.accumulate(total, f"{total} * {decay}" if decay else total, pieces, chunk, result.precision)

    def store_chunks(self, result: Result, values: Sequence[str]) -> None:
        assert result.matrix
        for value, (_, chunk) in zip(values, self.held.chunks(result.matrix.feature), strict=True):
            self.store(self.k, result, value, self.place | chunk)

    def _loads_sides_first(self, run: Run) -> bool:
        """Whether a step loads its biases and masks before its products, which holds more registers.

        Triton gives a value the layout of the last load or product that it comes from. Outside a loop, the layout of a
        load would send the scores through shared memory, and the softmax would be computed once in each layout.
        """
        is_single = run.end - run.start == 1 and self.plan.parts == 1
        return self.work.kind is Kind.OVER_KEYS or (self.work.kind is Kind.FORWARD and is_single)

    def _matrices_of(self, product: Product) -> tuple[Matrix, Matrix]:
        """Returns the matrix that is held, and then the one that is walked."""
        return (product.of_keys, product.of_rows) if self.holds_keys else (product.of_rows, product.of_keys)

    def _loop(self, run: Run) -> Iterator[tuple[sympy.Expr, Place]]:
        """Yields the number of the block and the place along the repeated axes, for this part's share of ``run``."""
        k, repeats, parts = self.k, self.inputs.extent(self.repeated), self.plan.parts
        skipped = run.gap[1] - run.gap[0] if run.gap else _ZERO
        count = (run.end - run.start - skipped) * repeats
        if count == 1 and parts == 1:
            yield run.start, Place()
        elif count != 0:
            total, part = k.index("count", count), self.origin.point[self.part]
            bounds = (FloorDiv(total * share, parts) for share in (part, part + 1))
            with k.loop(next(bounds), next(bounds), 1, run.is_pipelined) as counter:
                number = k.index("number", counter)
                block = k.index("block", run.start + FloorDiv(number, repeats))
                if run.gap:
                    block = k.index("block", f"{block} + tl.where({block} < {run.gap[0]}, 0, {k.text(skipped)})")
                repeat = sympy.Mod(number, repeats)
                yield block, Place(self.inputs.point(k.index("repeat", repeat), self.repeated) if self.repeated else {})
