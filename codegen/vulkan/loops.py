"""Writes the loops of a shader. They are unrolled here, because a driver may not do it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import sympy
from torch._inductor.utils import IndentedBuffer, sympy_product

from inductor_ext.codegen.common.arithmetic import hint

_UNROLLED_LINES = 2000  # A loop is written out if that takes no more lines.
_TRIPS_IN_A_STEP = 4  # Otherwise each step of the loop takes this many elements, so that their loads overlap.


@contextlib.contextmanager
def braces(code: IndentedBuffer, opening: str = "") -> Iterator[None]:
    code.writeline(f"{opening} {{".lstrip())
    with code.indent():
        yield
    code.writeline("}")


@dataclass(frozen=True)
class Loop:
    """A loop over the flat ``position`` within ``dims``, in which ``lanes`` work-items take turns."""

    position: sympy.Symbol
    dims: dict[sympy.Symbol, sympy.Expr]
    lanes: int
    lane: str  # This expression gives the number of the work-item among those lanes.

    @property
    def length(self) -> sympy.Expr:
        return sympy_product(self.dims.values())

    def around(self, statements: IndentedBuffer, limit: str, numbers_trips: bool) -> IndentedBuffer:
        """``limit`` is the text of the length. With ``numbers_trips``, the constant ``trip`` counts the elements."""
        code, lanes, length, lines = IndentedBuffer(), self.lanes, self.length, len(statements._lines)
        lane, reached = self.lane if lanes > 1 else "0", f"{self.position}_reached"

        def write_trip(position: str, opening: str = "", number: int = 0) -> None:
            with braces(code, opening):
                code.writelines([f"const trip = {number};"] * numbers_trips)
                code.writeline(f"let {self.position}: index_t = {position};")
                code.splice(statements)

        if numbers_trips or (length.is_number and math.ceil(length / lanes) * lines <= _UNROLLED_LINES):
            for number, start in enumerate(range(0, length, lanes)):
                write_trip(
                    f"{lane} + {start}", f"if ({lane} < {length - start})" * bool(start + lanes > length), number
                )
            return code
        with braces(code):
            code.writeline(f"var {reached}: index_t = {lane};")
            if lines * _TRIPS_IN_A_STEP <= _UNROLLED_LINES and hint(length) >= _TRIPS_IN_A_STEP * lanes:
                step = _TRIPS_IN_A_STEP * lanes
                with braces(code, f"for (; {reached} + {step - lanes} < {limit}; {reached} += {step})"):
                    for start in range(0, step, lanes):
                        write_trip(f"{reached} + {start}")
            write_trip(reached, f"for (; {reached} < {limit}; {reached} += {lanes})")
        return code
