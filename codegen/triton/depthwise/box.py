"""Loads the small box of elements that one thread of a depthwise kernel needs, a whole line of the box at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy
from torch._inductor import ir

from inductor_ext.codegen.triton.depthwise.tiling import Tiling
from inductor_ext.codegen.triton.tile.kernel import all_of
from inductor_ext.codegen.triton.tile.loads import Padding


class Side(NamedTuple):
    """The elements that a thread needs along one axis. They lie at ``positions`` from its ``origin``."""

    origin: sympy.Expr
    positions: Sequence[int]
    last_origin: sympy.Expr | None = None  # No origin is greater. It is None if every element is known to exist.
    chunk: int = 1  # One load takes this many neighbouring elements.

    @property
    def starts(self) -> range:
        return load_starts(self.positions, self.chunk)


def load_starts(positions: Sequence[int], chunk: int) -> range:
    """Returns evenly spaced places for loads of ``chunk`` elements, which together take all ``positions``."""
    starts = sorted({position // chunk * chunk for position in positions})
    return range(starts[0], starts[-1] + 1, math.gcd(*(start - starts[0] for start in starts)) or 1)


def line_axis(loads: Sequence[int]) -> int:
    """Returns the axis along which one tile runs, given the number of loads along each axis."""
    return max(reversed(range(len(loads))), key=loads.__getitem__)


class Box:
    """The elements of ``source`` that one thread needs. A line is loaded when one of its elements is first used."""

    def __init__(
        self,
        tiling: Tiling,
        source: ir.Pointwise,
        leading: Sequence[Sequence[sympy.Expr]],
        sides: Sequence[Side],
        live: str | None = None,
    ) -> None:
        """Starts an empty box. ``leading`` has the first two indices, once for all lanes or else once for each lane.

        An element is zero if it lies outside ``source``, or if ``live`` is false.
        """
        self._k, self._tiling = tiling.k, tiling
        self._source, self._leading, self._sides, self._live = source, leading, sides, live
        self.line_axis = line_axis([len(side.starts) for side in sides])
        self._values: dict[tuple[int, ...], str] = {}
        line, chunk = sides[self.line_axis].starts, sides[-1].chunk
        self._along = line.start + (line.step * tiling.steps(len(line)) if len(line) > 1 else sympy.S.Zero)
        self._within = tiling.k.step("within", tiling.vector(chunk)) if chunk > 1 else sympy.S.Zero

    def __getitem__(self, place: tuple[int, ...]) -> str:
        if place not in self._values:
            self._load_line([position // side.chunk * side.chunk for position, side in zip(place, self._sides)])
        return self._values[place]

    def _load_line(self, first: list[int]) -> None:
        line, chunk = self._sides[self.line_axis].starts, self._sides[-1].chunk
        tiles = self._read(first)
        tile = self._tiling.of_lanes(tiles, len(line)) if len(tiles) > 1 else tiles[0]
        for number, value in enumerate(self._tiling.values(tile, len(line), chunk)):
            place = [*first[: self.line_axis], line[number // chunk], *first[self.line_axis + 1 :]]
            self._values[(*place[:-1], place[-1] + number % chunk)] = value

    def _read(self, first: list[int]) -> list[str]:
        k, index = self._k, []
        masks: dict[sympy.Symbol, str | None] = {}
        for axis, (side, start) in enumerate(zip(self._sides, first)):
            at, starts = (self._along, side.starts) if axis == self.line_axis else (sympy.Integer(start), [start])
            index.append(side.origin + at)
            masks |= dict.fromkeys(side.origin.free_symbols, all_of(self._live, self._inside(axis, at, starts)))
        index[-1] += self._within
        padding = Padding(all_of(*masks.values()), 0.0)
        return [k.read(self._source, [*leading, *index], masks, padding) for leading in self._leading]

    def _inside(self, axis: int, at: sympy.Expr, starts: Sequence[int]) -> str | None:
        """Returns whether the loads at ``at`` are inside the source. The compiler drops the tests that cannot fail."""
        k, side, size = self._k, self._sides[axis], self._source.get_size()[axis + 2]
        if side.last_origin is None:
            return None
        origin, room = k.text(side.origin), size - side.last_origin
        unsafe = [start for start in starts if not (room.is_number and start < room)]

        def test(of_thread: str, of_step: str) -> str:
            return f"({of_thread})" if at.is_number else f"(({k.text(at)} {of_step}) | ({of_thread}))"

        tests = [test(f"{origin} >= {k.text(-at)}", ">= 0")] * (starts[0] < 0)
        tests += [test(f"{origin} < {k.text(size - at)}", f"< {start}") for start in unsafe[:1]]
        return k.condition("inside", " & ".join(tests)) if tests else None
