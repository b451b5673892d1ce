"""The kernels that put the steps of the row walk together: one for whole rows, and two for rows that are split."""

import math

import sympy

from inductor_ext.codegen.common.arithmetic import ceil_pow2
from inductor_ext.codegen.triton.rows.arithmetic import Arithmetic
from inductor_ext.codegen.triton.rows.shape import RowPlan
from inductor_ext.codegen.triton.rows.walk import Rows, RowWalk
from inductor_ext.codegen.triton.tile.kernel import TileKernel


class WholeRows(RowWalk):
    """Holds as much of each row in registers as the plan allows, and streams the rest."""

    def write(self, k: TileKernel) -> None:
        self.begin(k)
        (first_held, count), rest = self._held_and_streamed()
        if rest:
            self.first_pass(k, *rest)
        chunks, rim = self.chunks(k, self.lane, first_held, count, self.safe), self.rim(k)
        values, rim_values = ([self.read(k, chunk) for chunk in each] for each in (chunks, rim))
        self.arithmetic.reduce(k, values + rim_values, has_lanes=bool(rest))
        self.finish_rows(k)
        if self.arithmetic.has_results:
            self.store(k, chunks, values)
            if rest:
                self.second_pass(k, *rest)
            # The rim comes last, because Triton lets no loop change the shape of the variables that a store sets.
            self.store(k, rim, rim_values)

    def _held_and_streamed(self) -> tuple[tuple[int, int], tuple[int, sympy.Expr] | None]:
        """Returns the first column and the number of the held chunks, and the bounds of any columns that are left.

        A row of known length is held at its end, so that the loop needs no masks.
        """
        lanes, span, held = self.plan.lanes, self.plan.lanes * self.plan.unroll, self.plan.held
        if not self.length.is_number:
            return (0, held), (held * lanes, self.length)
        stop = max(math.ceil((int(self.length) - held * lanes) / span), 0) * span
        return (stop, max(math.ceil((int(self.length) - stop) / lanes), 0)), (0, sympy.Integer(stop)) if stop else None


class PartStates(RowWalk):
    """The first of two kernels for split rows. It reduces each part, and stores its state."""

    def __init__(self, rows: Rows, plan: RowPlan, arithmetic: Arithmetic) -> None:
        super().__init__(rows, plan, arithmetic)
        self.name, self.stores, self.may_overwrite_input = f"{arithmetic.name} parts", 1, False

    def write(self, k: TileKernel) -> None:
        self.begin(k)
        self.first_pass(k, 0, self.part_length)
        self.arithmetic.reduce(k, [self.read(k, chunk, self.arithmetic.reduced) for chunk in self.rim(k)], True)
        k.store_tile(k.offset(self.place), self.arithmetic.state, self.live)


class PartResults(RowWalk):
    """The second kernel for split rows. It merges the states of the parts, and writes one part of each row.

    An arithmetic with no state needs this kernel alone.
    """

    @property
    def parts(self) -> int:
        return self.plan.parts if self.arithmetic.has_results else 1

    def write(self, k: TileKernel) -> None:
        self.begin(k)
        if self.arithmetic.state:
            assert self.plan.parts == ceil_pow2(self.plan.parts)
            part = k.index("part", k.arange(self.plan.parts, 1, 2))
            for name, source in zip(self.arithmetic.state, self.sources[len(self.arithmetic.sources) :], strict=True):
                k.line(f"lane_{name} = {k.read(source, self.at(part), {self.row: self.live})}")
            self.arithmetic.reduce(k, [], has_lanes=True)
        self.finish_rows(k)
        if self.arithmetic.has_results:
            self.second_pass(k, 0, self.part_length)
            rim = self.rim(k)
            self.store(k, rim, [self.read(k, chunk) for chunk in rim])
