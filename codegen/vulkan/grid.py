"""Places the work-items of a shader, and writes the loop over a row. All the rows lie on one axis."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import IndentedBuffer, sympy_index_symbol
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

from inductor_ext.codegen.clike.dialect import Value
from inductor_ext.codegen.clike.grid import FAST, INT32_LIMIT, SLOW, Grid
from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.target import WorkGroupTarget
from inductor_ext.codegen.vulkan.dialect import WGSL, WgslIndexPrinter
from inductor_ext.codegen.vulkan.magnitudes import Magnitudes

VECTOR = sympy_index_symbol("xvector")  # This is the number of a work-item that owns its rows.
_VECTOR_IN_DIM = sympy_index_symbol("xvector_in_dim")
_POSITION = sympy_index_symbol("r0_position")

_UNROLLED_LINES = 600  # A loop is written out if that takes no more lines.
_TRIPS_IN_A_STEP = 4  # Otherwise each step of the loop takes this many elements, so that their loads overlap.


@contextlib.contextmanager
def braces(code: IndentedBuffer, opening: str = "") -> Iterator[None]:
    code.writeline(f"{opening} {{".lstrip())
    with code.indent():
        yield
    code.writeline("}")


class VulkanGrid(Grid):
    dialect = WGSL

    def __init__(self, kernel: Kernel[Any], space: Space, mapping: Mapping, target: WorkGroupTarget) -> None:
        super().__init__(kernel, space, mapping, target)
        self._printer = WgslIndexPrinter()
        self._magnitudes = Magnitudes(self.ranges)
        # Each component of a vector has the same expressions, and simplifying them takes most of the time.
        self._simplified = functools.cache(super().located)
        self._components: list[dict[sympy.Symbol, sympy.Expr]] = [{}] * mapping.vector
        self.ranges |= {VECTOR: ceil_div(space.rows, mapping.vector), _POSITION: space.length}

    @property
    def groups(self) -> sympy.Expr:
        if self.mapping.lanes > 1:
            return ceil_div(self.space.rows, self.mapping.group[0])
        return ceil_div(self.space.rows, GROUP_ITEMS * self.mapping.vector)

    @property
    def may_overrun(self) -> bool:
        """Whether a work-item that does not return at once may compute a row past the end."""
        step = self.mapping.group[0] * self.mapping.vector
        return not V.graph.sizevars.statically_known_multiple_of(self.space.rows, step)

    @property
    def liveness(self) -> list[str]:
        """The conditions under which the current row exists."""
        if not self.may_overrun:
            return []
        if self.mapping.lanes > 1:
            return ["is_live"]
        return [f"{self.text(FAST)} < {self.printed(self.space.rows)}"] if self.component else []

    @property
    def lanes_apart(self) -> int:
        """How far the numbers of neighbouring lanes of a row lie apart within the work-group."""
        return self.mapping.group[0] if self.mapping.interleaves else 1

    def located(self, index: sympy.Expr | int) -> sympy.Expr:
        return self._simplified(index).xreplace(self._components[self.component])

    def host_value(self, python: str) -> Value:
        return Value(f"scalars.{self.host_argument(python)}", torch.int64)

    def _fits_int32(self, index: sympy.Expr) -> bool:
        """A GPU is slow in int64, so symbolic sizes get a guard, which ``guard_int32`` adds for the whole shader."""
        limits = (self.ranges.get(symbol, symbol) for symbol in index.free_symbols)
        return super()._fits_int32(index) if all(each.is_Integer for each in limits) else self._magnitudes.add(index)

    def guard_int32(self) -> None:
        self.needs_int64 = self.needs_int64 or not self._magnitudes.guard_below(INT32_LIMIT)

    def place(self, code: IndentedBuffer) -> None:
        """A row past the end is computed as the last row, because its lanes have to reach every barrier."""
        if self.mapping.lanes == 1:
            code.writeline(f"let {VECTOR} = group * {GROUP_ITEMS} + index_t(member);")
            code.writeline(f"if ({VECTOR} >= {self.printed(self.ranges[VECTOR])}) {{ return; }}")
            self.place_vector(code)
            return
        (count, lanes), rows = self.mapping.group, self.printed(self.space.rows)
        lane, row = (f"/ {count}", f"% {count}") if self.mapping.interleaves else (f"% {lanes}", f"/ {lanes}")
        code.writeline(f"if (group * {count} >= {rows}) {{ return; }}")
        code.writeline(f"let lane = index_t(member {lane});")
        position = f"group * {count} + index_t(member {row})"
        if self.may_overrun:
            code.writeline(f"let is_live = {position} < {rows};")
            position = f"min({position}, {rows} - 1)"
        code.writeline(f"let {SLOW} = {position};")
        self._unravel(code, SLOW, self.space.row_dims)

    def place_vector(self, code: IndentedBuffer) -> None:
        """Declares the coordinates of the rows of the vector with the number ``VECTOR``."""
        width, dims = self.mapping.vector, self.space.row_dims
        self._components = [{FAST: width * VECTOR + component} for component in range(width)]
        if width == 1:
            self._unravel(code, VECTOR, dims)
            return
        *outer, last = dims
        if not outer or V.graph.sizevars.statically_known_multiple_of(dims[last], width):
            self.ranges[_VECTOR_IN_DIM] = FloorDiv(dims[last] + (width - 1) * (not outer), width)
            self._unravel(code, VECTOR, {each: self.ranges[each] for each in (*outer, _VECTOR_IN_DIM)})
            for component, values in enumerate(self._components):
                values[last] = width * _VECTOR_IN_DIM + component
            return
        # A vector may cross the end of the last dimension, so each component has coordinates of its own.
        for component, values in enumerate(self._components):
            values |= {variable: sympy_index_symbol(f"{variable}_{component}") for variable in dims}
            self.ranges |= (own := {values[variable]: size for variable, size in dims.items()})
            self._unravel(code, values[FAST], own)

    def repeat(self, code: IndentedBuffer, statements: IndentedBuffer) -> None:
        """The lanes of a row take turns along its flat position. Loops are unrolled here, as a driver may not."""
        lanes, length = self.mapping.lanes, self.space.length
        lane, limit = "lane" if lanes > 1 else "0", self.printed(length)

        def write_trip(position: str, number: int | None = None, opening: str = "") -> None:
            with braces(code, opening):
                code.writelines([f"const trip = {number};"] * bool(self.held_trips))
                code.writeline(WGSL.declaration("index_t", _POSITION, position))
                self._unravel(code, _POSITION, self.space.loop_dims)
                code.splice(statements)

        lines = len(statements._lines) + len(self.space.loop_dims)
        if self.held_trips or (length.is_number and math.ceil(length / lanes) * lines <= _UNROLLED_LINES):
            for number, start in enumerate(range(0, length, lanes)):
                write_trip(f"{lane} + {start}", number, f"if (lane < {length - start})" * bool(start + lanes > length))
            return
        with braces(code):
            code.writeline(WGSL.declaration("index_t", "reached", lane, may_change=True))
            if lines * _TRIPS_IN_A_STEP <= _UNROLLED_LINES:
                step = _TRIPS_IN_A_STEP * lanes
                with braces(code, f"for (; reached + {step - lanes} < {limit}; reached += {step})"):
                    for start in range(0, step, lanes):
                        write_trip(f"reached + {start}")
            write_trip("reached", opening=f"for (; reached < {limit}; reached += {lanes})")
