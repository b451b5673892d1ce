"""The safe softmax kernels.

A *dead row* is all ``-inf``, and its result is zero. The running maximum never goes below the lowest finite value. So a
dead row sums to exactly zero and no other row does, and finding dead rows takes no reduction of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type

from inductor_ext.codegen.common.arithmetic import ceil_div, ceil_pow2, unravel
from inductor_ext.codegen.triton.softmax.plan import SoftmaxPlan
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram
from inductor_ext.codegen.triton.tile.loads import Padding


@dataclass(frozen=True)
class Rows:
    scores: ir.Pointwise  # Their type is float32 or float64.
    dim: int
    order: Sequence[int]
    lowest_is_overflow: bool  # If it is true, the lowest finite score stands for one that a cast took to -inf.


@dataclass(frozen=True)
class _Chunk:
    column: sympy.Symbol
    distance: int
    inside: str | None


class _RowProgram(TileProgram):
    """The base of the softmax kernels. A tile is ``block`` rows by ``lanes`` columns."""

    def __init__(self, rows: Rows, plan: SoftmaxPlan, *others: ir.Pointwise) -> None:
        self.sources = [rows.scores, *others]
        self.warps = plan.warps
        self.stores = plan.held + plan.unroll
        self.rows = rows
        self.plan = plan
        size = rows.scores.get_size()
        self.length: sympy.Expr = size[rows.dim]
        # In the grid, the parts of a row take the place of the softmax dimension.
        self.work = [sympy.Integer(plan.parts) if dim == rows.dim else extent for dim, extent in enumerate(size)]
        self.part_length = ceil_div(self.length, plan.parts * plan.lanes * plan.unroll) * plan.lanes * plan.unroll

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self.work), self.plan.block)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), self.part_length * self.plan.parts]

    def begin(self, k: TileKernel) -> None:
        plan, dtype = self.plan, self.rows.scores.get_dtype()
        self.row = k.index("row", f"program * {plan.block} + {k.arange(plan.block, 0, 2)}")
        self.live = k.below("live", self.row, sympy_product(self.work), plan.block)
        self.place = unravel(self.row, self.work, self.rows.order)
        start = self.place[self.rows.dim] * self.part_length
        self.lane = k.index("lane", k.arange(plan.lanes, 1, 2) + (f" + {k.text(start)}" if start != 0 else ""))
        k.line(f"lowest = tl.full([{plan.block}, 1], {torch.finfo(dtype).min!r}, {triton_type(dtype)})")

    def at(self, column: sympy.Expr) -> list[sympy.Expr]:
        return [column if dim == self.rows.dim else index for dim, index in enumerate(self.place)]

    def chunks(self, k: TileKernel, column: sympy.Symbol, count: int, safe: int) -> Iterator[_Chunk]:
        for distance in range(0, count * self.plan.lanes, self.plan.lanes):
            whole = distance + self.plan.lanes <= safe
            inside = None if whole else k.let("inside", f"{column} < {k.text(self.length - distance)}")
            yield _Chunk(column, distance, inside)

    def streamed(self, k: TileKernel, start: int, stop: sympy.Expr) -> Iterator[list[_Chunk]]:
        """Opens a loop over the columns from ``start`` to ``stop``, and yields once, inside it."""
        span = self.plan.lanes * self.plan.unroll
        whole = self.length.is_number and (self.length - start) % (span * self.plan.parts) == 0
        with k.loop(start, stop, span) as offset:
            column = k.index("column", f"{self.lane} + {offset}")
            yield list(self.chunks(k, column, self.plan.unroll, span if whole else 0))

    def read(self, k: TileKernel, chunk: _Chunk, eviction: str = "") -> str:
        masks = {self.row: self.live, chunk.column: chunk.inside}
        padding = Padding(chunk.inside, float("-inf"))
        value = k.read(self.rows.scores, self.at(chunk.column + chunk.distance), masks, padding, eviction)
        return k.let("score", k.broadcast(value, [self.plan.block, self.plan.lanes]))

    def store(self, k: TileKernel, chunk: _Chunk, weight: str) -> None:
        # A plain product could merge, unrounded, with a consumer's subtraction, and ``p - p`` would not be zero.
        probability = f"tl.fma({weight}, scale, 0.0)"
        k.store_tile(k.offset(self.at(chunk.column + chunk.distance)), [probability], self.live, chunk.inside)

    def scan(self, k: TileKernel, start: int, stop: sympy.Expr) -> None:
        """Leaves each lane's maximum in ``lane_top``, and its sum of exponentials in ``lane_total``."""
        k.line(f"lane_top = tl.broadcast_to(lowest, [{self.plan.block}, {self.plan.lanes}])")
        k.line("lane_total = tl.zeros_like(lane_top)")
        for chunks in self.streamed(k, start, stop):
            scores = [self.read(k, chunk, "evict_last") for chunk in chunks]
            k.line(f"raised = {_maximum(['lane_top', *scores])}")
            terms = " + ".join(f"tl.exp({score} - raised)" for score in scores)
            k.line(f"lane_total = lane_total * tl.exp(lane_top - raised) + {terms}")
            k.line("lane_top = raised")

    def combine(self, k: TileKernel, scores: Sequence[str], scanned: bool) -> list[str]:
        """Sets ``top`` and ``total`` of each row, and returns the exponentials of ``scores``."""
        k.line(f"top = tl.maximum(tl.max({_maximum([*scores] + ['lane_top'] * scanned)}, 1, keep_dims=True), lowest)")
        weights = [k.let("weight", f"tl.exp({score} - top)") for score in scores]
        # A plain product could merge, unrounded, with the sum that comes from another thread. The threads of a row
        # would then get different totals, and equal scores would get different probabilities.
        terms = weights + ["tl.fma(lane_total, tl.exp(lane_top - top), 0.0)"] * scanned
        k.line(f"total = tl.sum({' + '.join(terms)}, 1, keep_dims=True)")
        return weights

    def set_scale(self, k: TileKernel) -> None:
        inverse = (
            'tl.where(top == lowest, float("nan"), 1.0 / total)' if self.rows.lowest_is_overflow else "1.0 / total"
        )
        k.line(f"scale = tl.where(total == 0.0, 0.0, {inverse})")

    def rescan(self, k: TileKernel, start: int, stop: sympy.Expr) -> None:
        for chunks in self.streamed(k, start, stop):
            scores = [self.read(k, chunk, "evict_first") for chunk in chunks]
            for chunk, score in zip(chunks, scores):
                self.store(k, chunk, f"tl.exp({score} - top)")


def _maximum(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"tl.maximum({_maximum(values[:-1])}, {values[-1]})"


class Softmax(_RowProgram):
    """Holds the start of each row in registers, and reads whatever is left twice."""

    name = "safe_softmax"
    may_overwrite_input = True

    def write(self, k: TileKernel) -> None:
        self.begin(k)
        held = self.plan.held * self.plan.lanes
        known = int(self.length) if self.length.is_number else 0
        has_rest = not 0 < known <= held
        if has_rest:
            self.scan(k, held, self.length)
        head = list(self.chunks(k, self.lane, self.plan.held, known))
        weights = self.combine(k, [self.read(k, chunk) for chunk in head], has_rest)
        self.set_scale(k)
        for chunk, weight in zip(head, weights):
            self.store(k, chunk, weight)
        if has_rest:
            self.rescan(k, held, self.length)


class PartStatistics(_RowProgram):
    """The first of two kernels for split rows. It gives the maximum and the sum of exponentials of each part."""

    name = "safe_softmax statistics"

    def write(self, k: TileKernel) -> None:
        self.begin(k)
        self.scan(k, 0, self.part_length)
        self.combine(k, [], scanned=True)
        k.store_tile(k.offset(self.place), ["top", "total"], self.live)


class NormalisedParts(_RowProgram):
    """The second kernel for split rows. It merges the outputs of the first, and writes one part of each row."""

    name = "safe_softmax"
    may_overwrite_input = True

    def write(self, k: TileKernel) -> None:
        assert self.plan.parts == ceil_pow2(self.plan.parts)
        self.begin(k)
        part = k.index("part", k.arange(self.plan.parts, 1, 2))
        for name, source in zip(("lane_top", "lane_total"), self.sources[1:], strict=True):
            k.line(f"{name} = {k.read(source, self.at(part), {self.row: self.live})}")
        self.combine(k, [], scanned=True)
        self.set_scale(k)
        self.rescan(k, 0, self.part_length)
