"""Places the work-items of a shader, and writes the loops over a row. All the rows lie on one axis."""

import functools
import math
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import IndentedBuffer, sympy_index_symbol, sympy_product

from inductor_ext.codegen.clike.dialect import Value
from inductor_ext.codegen.clike.grid import INT32_LIMIT, SLOW, Grid
from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import ceil_div, hint, is_multiple
from inductor_ext.codegen.common.target import WorkGroupTarget
from inductor_ext.codegen.vulkan.dialect import WGSL, WgslIndexPrinter
from inductor_ext.codegen.vulkan.divisions import without_divisions
from inductor_ext.codegen.vulkan.loops import Loop
from inductor_ext.codegen.vulkan.magnitudes import Magnitudes
from inductor_ext.codegen.vulkan.vectors import VECTOR, vectors_of

_OUTER, _INNER = map(sympy_index_symbol, ("r0_outer", "r0_inner"))
_FEWEST_ADJACENT_LANES = 4  # At least this many lanes of a row read neighbouring elements.


class VulkanGrid(Grid):
    dialect = WGSL

    def __init__(self, kernel: Kernel[Any], space: Space, mapping: Mapping, target: WorkGroupTarget) -> None:
        super().__init__(kernel, space, mapping, target)
        self._printer = WgslIndexPrinter()
        self._magnitudes = Magnitudes(self.ranges)
        # Each component of a vector has the same expressions, and simplifying them takes most of the time.
        self._simplified = functools.cache(super().located)
        self.vectors = vectors_of(space.row_dims, mapping)
        self._components = [self.vectors.component(number) for number in range(mapping.vector)]
        self.ranges[VECTOR] = self.vectors.count

    @property
    def groups(self) -> sympy.Expr:
        if self.mapping.lanes > 1:
            return ceil_div(self.space.rows, self.mapping.group[0])
        return ceil_div(self.vectors.count, GROUP_ITEMS)

    @property
    def liveness(self) -> list[str]:
        """The conditions under which the current row exists. A work-item may compute one that does not."""
        if self.mapping.lanes > 1:
            return [] if is_multiple(self.space.rows, self.mapping.group[0]) else ["is_live"]
        return [] if self.vectors.are_whole else [f"is_live{self.component}"]

    @property
    def trips(self) -> sympy.Expr:
        """How many elements of a row fall to one lane."""
        return sympy.prod(ceil_div(loop.length, loop.lanes) for loop in self._loops)

    @property
    def lanes_apart(self) -> int:
        """How far the numbers of neighbouring lanes of a row lie apart within the work-group."""
        return self.mapping.group[0] if self.mapping.interleaves else 1

    def located(self, index: sympy.Expr | int) -> sympy.Expr:
        return self._simplified(index).xreplace(self._components[self.component])

    def _less_the_hosts_share(self, index: sympy.Expr) -> sympy.Basic:
        return without_divisions(super()._less_the_hosts_share(index), self._parameter)

    def host_value(self, python: str) -> Value:
        return Value(f"scalars.{self.host_argument(python)}", torch.int64)

    def _fits_int32(self, index: sympy.Expr) -> bool:
        """Accepts symbolic sizes too, because a GPU is slow in int64. ``guard_int32`` checks their bounds later."""
        limits = (self.ranges.get(symbol, symbol) for symbol in index.free_symbols)
        return super()._fits_int32(index) if all(each.is_Integer for each in limits) else self._magnitudes.add(index)

    def guard_int32(self) -> None:
        self.needs_int64 = self.needs_int64 or not self._magnitudes.guard_below(INT32_LIMIT)

    def place(self, code: IndentedBuffer) -> None:
        """Writes the position. A row past the end repeats the last row, since its lanes must reach every barrier."""
        if self.mapping.lanes == 1:
            code.writeline(f"let {VECTOR} = group * {GROUP_ITEMS} + index_t(member);")
            code.writeline(f"if ({VECTOR} >= {self.printed(self.ranges[VECTOR])}) {{ return; }}")
            self.vectors.place(code, self)
            return
        (count, lanes), rows = self.mapping.group, self.printed(self.space.rows)
        lane, row = (f"/ {count}", f"% {count}") if self.mapping.interleaves else (f"% {lanes}", f"/ {lanes}")
        code.writeline(f"if (group * {count} >= {rows}) {{ return; }}")
        code.writeline(f"let lane = index_t(member {lane});")
        position = f"group * {count} + index_t(member {row})"
        if self.liveness:
            code.writeline(f"let is_live = {position} < {rows};")
            position = f"min({position}, {rows} - 1)"
        code.writeline(f"let {SLOW} = {position};")
        self.unravel(code, SLOW, self.space.row_dims)

    @functools.cached_property
    def _loops(self) -> list[Loop]:
        """The loops over a row: an inner one along its last dimension, and an outer one along all the others.

        The lanes are divided between them so that few stand idle, and neighbouring lanes still read neighbours.
        """
        dims, lanes = list(self.space.loop_dims.items()), self.mapping.lanes
        if len(dims) < 2:
            return [Loop(_INNER, dict(dims), lanes, "lane")]
        height, width = hint(sympy_product(size for _, size in dims[:-1])), hint(dims[-1][1])
        fewest = 1 if self.mapping.interleaves else min(lanes, _FEWEST_ADJACENT_LANES)
        counts = [lanes >> shift for shift in range(lanes.bit_length()) if lanes >> shift >= fewest]
        inner = min(counts, key=lambda count: math.ceil(width / count) * math.ceil(height / (lanes // count)))
        return [
            Loop(_OUTER, dict(dims[:-1]), lanes // inner, f"index_t(natural_t(lane) / {inner})"),
            Loop(_INNER, dict(dims[-1:]), inner, f"(lane & {inner - 1})"),
        ]

    def repeat(self, code: IndentedBuffer, statements: IndentedBuffer) -> None:
        for loop in reversed(self._loops):
            self.ranges[loop.position] = loop.length
            trip = IndentedBuffer()
            self.unravel(trip, loop.position, loop.dims)
            trip.splice(statements)
            statements = loop.around(trip, self.printed(loop.length), numbers_trips=bool(self.held_trips))
        code.splice(statements)
