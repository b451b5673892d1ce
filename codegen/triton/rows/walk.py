"""How a kernel walks along rows. What it computes on the way is left to an ``Arithmetic``.

A walk has up to two passes. The first reduces each row to a few numbers, and the second computes each result from its
element and those numbers. Elements stay in registers between the passes if they are *held*, and are read twice if they
are *streamed*. A row that is *split* into parts takes a kernel for each pass.

A tile is ``block`` rows by ``lanes`` columns, and a *chunk* is the part of the rows that one tile covers. If rows do
not start at aligned addresses, the chunks may cover only their aligned vectors. The few elements before and after those
are the *rim*, which has a narrow tile of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.arithmetic import ceil_div, known_divisor, unravel
from inductor_ext.codegen.triton.rows.arithmetic import Arithmetic, Values
from inductor_ext.codegen.triton.rows.shape import RowPlan
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of
from inductor_ext.codegen.triton.tile.loads import Padding


@dataclass(frozen=True)
class Rows:
    dim: int
    order: Sequence[int]  # These are the dimensions, from the slowest in memory to the fastest.
    offset: Callable[[Sequence[sympy.Expr]], sympy.Expr]  # It gives an element's place in the largest buffer.
    is_half: bool  # Whether that buffer holds half-precision values.


class _Chunk(NamedTuple):
    lane: sympy.Symbol
    shift: sympy.Expr | int  # The chunk's columns are ``lane + shift``.
    inside: str | None
    is_rim: bool = False


class RowWalk(TileProgram):
    """The steps that the row kernels share. ``part_states`` are the outputs of the first kernel for split rows."""

    is_bound_by_arithmetic = True

    def __init__(self, rows: Rows, plan: RowPlan, arithmetic: Arithmetic, *part_states: ir.Pointwise) -> None:
        self.name = arithmetic.name
        self.sources = [*arithmetic.sources, *part_states]
        self.warps = plan.warps
        self.stores = plan.held + plan.unroll + (plan.aligned_to > 1) if arithmetic.has_results else 1
        self.may_overwrite_input = arithmetic.has_results and not plan.overlap
        self.may_approximate = arithmetic.is_part_of_loss and rows.is_half
        self.rows = rows
        self.plan = plan
        self.arithmetic = arithmetic
        self.length: sympy.Expr = arithmetic.sources[0].get_size()[rows.dim]
        self.part_length = ceil_div(self.length, plan.parts * plan.lanes * plan.unroll) * plan.lanes * plan.unroll

    @property
    def parts(self) -> int:
        """How many programs share a row."""
        return self.plan.parts

    @property
    def work(self) -> list[sympy.Expr]:
        """The sizes that the grid runs over. The parts of a row take the place of its columns."""
        size = self.sources[0].get_size()
        return [sympy.Integer(self.parts) if dim == self.rows.dim else extent for dim, extent in enumerate(size)]

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self.work), self.plan.block - self.plan.overlap)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), self.part_length * self.plan.parts]

    def begin(self, k: TileKernel) -> None:
        """Finds the rows of this program, and the columns of its first chunk."""
        plan = self.plan
        self.row = k.index("row", f"program * {plan.block - plan.overlap} + {k.arange(plan.block, 0, 2)}")
        self.live = k.below("live", self.row, sympy_product(self.work), None if plan.overlap else plan.block)
        self.of_row = [self.row]  # These indices are valid only in the rows that are live.
        self.place = unravel(self.row, self.work, self.rows.order)
        self.part = self.place[self.rows.dim]
        self.in_first_part = k.let("in_first_part", f"{k.text(self.part)} == 0") if self.parts > 1 else None
        start = self.part * self.part_length
        self.lane = k.index("lane", k.arange(plan.lanes, 1, 2) + (f" + {k.text(start)}" if start != 0 else ""))
        self.head, self.end = self._aligned_stretch(k) if plan.aligned_to > 1 else (sympy.S.Zero, self.length)
        self.arithmetic.begin(k, plan.block)

    def _aligned_stretch(self, k: TileKernel) -> tuple[sympy.Expr, sympy.Expr]:
        """Returns the column at which the aligned vectors of each row begin, and how many elements they hold.

        Triton loads a vector only if it can tell that the address is aligned and that all its lanes share one mask.
        """
        vector, start, length = self.plan.aligned_to, self.rows.offset(self.at(0)), k.text(self.length)
        if known_divisor(start, vector) == vector:
            return sympy.S.Zero, k.index("end", f"({length}) // {vector} * {vector}")
        first = k.index("first", f"({k.text(start)} + {vector - 1}) // {vector} * {vector}")
        head = k.index("head", f"tl.minimum({k.text(first - start)}, {length})")
        k.abbreviate(start + head, first)
        self.of_row += [first, head]
        return head, k.index("end", f"({length} - {head}) // {vector} * {vector}")

    def _ownership(self, k: TileKernel) -> str | None:
        """Returns the mask of the elements that this program stores, among those that its neighbours compute too.

        The elements of a sector go to the program that starts nearest before the sector's first row. If two programs
        wrote parts of one sector, the L2 cache would take far longer over it.
        """
        if not self.plan.overlap:
            return None
        step = self.plan.block - self.plan.overlap
        vector = (
            self.plan.overlap & -self.plan.overlap
        )  # The overlap is a sector less a vector, so this is its low bit.
        # Only the first row of each vector counts, which shows Triton that the vector's lanes share their mask.
        leader = k.index("leader", f"{self.row} // {vector} * {vector}")
        place = unravel(leader, self.work, self.rows.order)
        place[self.rows.dim] = self.lane
        within = f"({k.text(k.offset(place))}) % {self.plan.overlap + vector} // {vector} * {vector}"
        owner = k.let("owner", f"tl.maximum({leader} - {within}, 0) - program * {step}")
        return k.let("owned", f"({owner} >= 0) & ({owner} < {step})")

    def at(self, column: sympy.Expr | int) -> list[sympy.Expr]:
        """Returns the index of the elements at ``column`` of this program's rows."""
        return [sympy.sympify(column) if dim == self.rows.dim else index for dim, index in enumerate(self.place)]

    def chunks(self, k: TileKernel, lane: sympy.Symbol, start: int, count: int, safe: int) -> list[_Chunk]:
        """Returns ``count`` neighbouring chunks from ``lane + start`` on. Those that end by ``safe`` need no mask."""
        chunks = []
        for distance in range(start, start + count * self.plan.lanes, self.plan.lanes):
            whole = distance + self.plan.lanes <= safe
            inside = None if whole else k.let("inside", f"{lane} < {k.text(self.end - distance)}")
            chunks.append(_Chunk(lane, self.head + distance, inside))
        return chunks

    @property
    def safe(self) -> int:
        """How many columns the chunks of every row are known to have."""
        return int(self.length) - 2 * (self.plan.aligned_to - 1) if self.length.is_number else 0

    def rim(self, k: TileKernel) -> list[_Chunk]:
        """Returns the rim, if the plan has one. It belongs to the first part of a row."""
        if self.plan.aligned_to == 1:
            return []
        count = k.let("count", k.arange(2 * self.plan.aligned_to, 1, 2))
        column = k.index("rim", f"tl.where({count} < {self.head}, {count}, {count} + {self.end})")
        inside = all_of(f"({column} < {k.text(self.length)})", self.in_first_part)
        return [_Chunk(column, 0, k.let("in_rim", str(inside)), is_rim=True)]

    def streamed(
        self, k: TileKernel, start: int, stop: sympy.Expr, count: int | None, eviction: str
    ) -> Iterator[tuple[list[_Chunk], list[Values]]]:
        """Opens a loop over the columns from ``start`` to ``stop``, and yields once, inside it, what it has read."""
        if any(len(source.get_read_names()) > 1 for source in self.arithmetic.sources[:count]):
            # Triton moves no load out of a loop. The loop reuses what this read finds out about each row, such as its
            # label, and Triton drops the rest of the read.
            self.read(k, self.chunks(k, self.lane, 0, 1, 0)[0], count, eviction)
        span = self.plan.lanes * self.plan.unroll
        whole = stop.is_number and (stop - start) % span == 0 and stop * self.plan.parts <= self.safe
        with k.loop(start, stop, span) as offset:
            column = k.index("column", f"{self.lane} + {offset}")
            chunks = self.chunks(k, column, 0, self.plan.unroll, span if whole else 0)
            yield chunks, [self.read(k, chunk, count, eviction) for chunk in chunks]

    def read(self, k: TileKernel, chunk: _Chunk, count: int | None = None, eviction: str = "") -> Values:
        """Reads the first ``count`` sources, or all of them."""
        masks = {**dict.fromkeys(self.of_row, self.live), chunk.lane: chunk.inside}
        shape = [self.plan.block, 2 * self.plan.aligned_to if chunk.is_rim else self.plan.lanes]
        names = []
        for source, operand in zip(self.arithmetic.sources[:count], self.arithmetic.operands):
            padding = None if operand.padding is None else Padding(chunk.inside, operand.padding)
            value = k.read(source, self.at(chunk.lane + chunk.shift), masks, padding, eviction)
            names.append(k.let(operand.name, k.broadcast(value, shape)))
        return Values(names, chunk.inside, chunk.is_rim)

    def store(self, k: TileKernel, chunks: Sequence[_Chunk], values: Sequence[Values]) -> None:
        for chunk, each in zip(chunks, values, strict=True):
            offset = k.offset(self.at(chunk.lane + chunk.shift))
            k.store_tile(offset, [self.arithmetic.result(each)], self.live, chunk.inside, self.owned)

    def first_pass(self, k: TileKernel, start: int, stop: sympy.Expr) -> None:
        self.arithmetic.clear_lanes(k, [self.plan.block, self.plan.lanes])
        eviction = "evict_last" if self.arithmetic.has_results else ""
        for _, values in self.streamed(k, start, stop, self.arithmetic.reduced, eviction):
            self.arithmetic.add_to_lanes(k, values)

    def second_pass(self, k: TileKernel, start: int, stop: sympy.Expr) -> None:
        for chunks, values in self.streamed(k, start, stop, None, "evict_first" if self.arithmetic.state else ""):
            self.store(k, chunks, values)

    def finish_rows(self, k: TileKernel) -> None:
        """Prepares the second pass, and stores each row's summary. Without results, that is the main output."""
        self.arithmetic.finish(k)
        self.owned = self._ownership(k)
        if not self.arithmetic.has_results:
            k.store_tile(k.offset(self.at(0)), self.arithmetic.summary, self.live)
            return
        for number, name in enumerate(self.arithmetic.summary):
            k.store_other(number, self.at(0), name, self.live, self.in_first_part)
