"""The shader of a matrix product, with the pointwise nodes that were fused after it.

A work-group computes one tile of the result. Its 16 x 16 work-items copy a strip of each operand into shared memory,
and then each adds the strips' products to its own sums: 4 or 8 rows by 4 or 8 columns, in *quads* of four neighbours.
The operands and the fused nodes are functions, which the common generator writes from Inductor's IR.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer, sympy_index_symbol
from torch._inductor.virtualized import OpsValue

from inductor_ext.codegen.clike.body import Block
from inductor_ext.codegen.clike.dialect import Value
from inductor_ext.codegen.clike.gpu_mapping import flat_mapping
from inductor_ext.codegen.clike.grid import FAST
from inductor_ext.codegen.clike.mapping import Mapping
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import ceil_div, hint, is_multiple, ravel
from inductor_ext.codegen.vulkan.device import Limits
from inductor_ext.codegen.vulkan.kernel import Shader
from inductor_ext.codegen.vulkan.loops import braces
from inductor_ext.codegen.vulkan.product import Operand, Product, ProductBuffer
from inductor_ext.codegen.vulkan.transfers import Transfers
from inductor_ext.codegen.vulkan.vectors import VECTOR

_SIDE = 16  # The work-items of a group form a square with this side.
_STRIP = 16  # A strip holds this many terms.
_ENOUGH_TILES = 256  # A tile is made smaller while there are fewer, so that a large GPU stays busy.

_BATCH, _ROW, _COLUMN, _TERM = map(sympy_index_symbol, ("xbatch", "xrow", "xcolumn", "r0_term"))


@dataclass(frozen=True)
class _Side:
    """One operand, and the axis of the result that it varies along."""

    name: str
    operand: Operand
    variable: sympy.Symbol
    size: sympy.Expr
    quads: int  # Each work-item computes this many quads along the axis, and copies as many into each strip.

    @property
    def tile(self) -> int:
        return 4 * _SIDE * self.quads

    @property
    def pitch(self) -> int:
        """How many quads lie between two terms of a strip. The spare one spreads the stores over the memory banks."""
        return _SIDE * self.quads + 1

    @property
    def copied(self) -> list[tuple[str, str]]:
        """The term and the quad of each part that a work-item copies. Neighbours read neighbouring memory."""
        term, quad = ("across", "down") if self.operand.has_adjacent_terms else ("down", "across")
        return [(term, f"({quad} + {number * _SIDE})") for number in range(self.quads)]


def _sides(product: Product) -> tuple[_Side, _Side]:
    rows, columns = (max(hint(each), 1) for each in (product.rows, product.columns))

    def tiles(quads: tuple[int, int]) -> int:
        return hint(product.batches) * -(-rows // (64 * quads[0])) * -(-columns // (64 * quads[1]))

    def suits(quads: tuple[int, int]) -> bool:
        wastes_little = tiles(quads) * quads[0] * quads[1] <= 1.25 * tiles((1, 1))
        return wastes_little and tiles(quads) >= _ENOUGH_TILES

    quads = next(filter(suits, [(2, 2), (2, 1), (1, 2)]), (1, 1))
    return (
        _Side("left", product.left, _ROW, product.rows, quads[0]),
        _Side("right", product.right, _COLUMN, product.columns, quads[1]),
    )


class TiledProduct(Shader):
    def __init__(
        self, buffer: ProductBuffer, nodes: Sequence[SchedulerNode], limits: Limits, transfers: Transfers
    ) -> None:
        self._buffer, self._product = buffer, buffer.product
        self._sides = _sides(self._product)
        self._own_functions: dict[str, IndentedBuffer] = {}
        super().__init__(nodes, limits, transfers)

    def _mapping(self, space: Space, nodes: Sequence[SchedulerNode]) -> Mapping:
        """Gives the fused nodes a quad of sums at once if it is an aligned vector of the result, and else one sum."""
        return flat_mapping(space, 4 if is_multiple(self._product.columns, 4) else 1)

    @property
    def reason(self) -> str:
        return "it is a matrix product, in tiles of {} x {}".format(*(side.tile for side in self._sides))

    @property
    def heading(self) -> str:
        return "// One work-group for each tile of {} x {}".format(*(side.tile for side in self._sides))

    @property
    def groups(self) -> sympy.Expr:
        return self._product.batches * sympy.prod(ceil_div(side.size, side.tile) for side in self._sides)

    def _begin(self, nodes: Sequence[SchedulerNode]) -> None:
        product = self._product
        self.grid.ranges |= {_BATCH: product.batches, _TERM: product.terms + 2 * _STRIP}
        for side in self._sides:
            self.grid.ranges[side.variable] = side.size + side.tile
            with self.body.inside(block := Block()):
                value = side.operand.load(_BATCH, side.variable, _TERM)
            # A row or a column past the end may be anything, since its sums are dropped. A term must be zero there.
            value = value.value if isinstance(value, OpsValue) else value
            block.code.writeline(f"return select(0.0, {value}, {_TERM} < {self.grid.printed(product.terms)});")
            signature = f"fn {side.name}({_BATCH}: index_t, {side.variable}: index_t, {_TERM}: index_t) -> f32"
            self._own_functions[signature] = block.code
        self.grid.vectors.place(self.head, self.grid)
        parameters = f"{_BATCH}: index_t, {_ROW}: index_t, {_COLUMN}: index_t, sums: vec4<f32>"
        self._own_functions |= {f"fn finish_quad({parameters})": self._finish_quad(), "": self._main()}

    def _write_passes(self, nodes: Sequence[SchedulerNode]) -> None:
        for node in nodes:
            if node.node is not self._buffer:
                self._write_node(node)
                continue
            for component in self.grid.components():
                total = f"sums.{'xyzw'[component]}" if self.grid.mapping.vector > 1 else "sums"
                self.body.store(self._buffer.get_name(), FAST, Value(total, torch.float32))

    def _functions(self) -> dict[str, IndentedBuffer]:
        sums = "vec4<f32>" if self.grid.mapping.vector > 1 else "f32"
        return {f"fn finish({VECTOR}: index_t, sums: {sums})": self._placed_statements(), **self._own_functions}

    def _globals(self) -> list[str]:
        return [f"var<workgroup> {side.name}_strip: array<vec4<f32>, {_STRIP * side.pitch}>;" for side in self._sides]

    def _main(self) -> IndentedBuffer:
        code, text = IndentedBuffer(), self.grid.printed
        tiles_down, tiles_across = (f"({text(ceil_div(side.size, side.tile))})" for side in self._sides)
        code.writeline(f"let {_BATCH} = group / ({tiles_down} * {tiles_across});")
        code.writeline(f"if ({_BATCH} >= {text(self._product.batches)}) {{ return; }}")
        code.writeline(f"let left_start = group / {tiles_across} % {tiles_down} * {self._sides[0].tile};")
        code.writeline(f"let right_start = group % {tiles_across} * {self._sides[1].tile};")
        code.writeline(f"let down = index_t(member / {_SIDE});")
        code.writeline(f"let across = index_t(member % {_SIDE});")
        code.writelines([f"var {name} = vec4<f32>();" for name in self._sums])
        self._fetch(code, "var ", "0")
        with braces(code, f"for (var start: index_t = 0; start < {text(self._product.terms)}; start += {_STRIP})"):
            for side in self._sides:
                for number, (term, quad) in enumerate(side.copied):
                    code.writeline(f"{side.name}_strip[u32({term} * {side.pitch} + {quad})] = {side.name}{number};")
            code.writeline("workgroupBarrier();")
            self._fetch(code, "", f"start + {_STRIP}")  # These loads are under way while the sums are computed.
            for position in range(_STRIP):
                with braces(code):
                    self._add_products(code, position)
            code.writeline("workgroupBarrier();")
        for name, (left, row, right) in self._sums.items():
            first_row = f"left_start + 4 * down + {4 * _SIDE * left + row}"
            first_column = f"right_start + 4 * across + {4 * _SIDE * right}"
            code.writeline(f"finish_quad({_BATCH}, {first_row}, {first_column}, {name});")
        return code

    @property
    def _sums(self) -> dict[str, tuple[int, int, int]]:
        """The variable of each quad of sums, with its quad of rows, its row in that quad, and its quad of columns."""
        places = itertools.product(range(self._sides[0].quads), range(4), range(self._sides[1].quads))
        return {f"sums{left}{row}{right}": (left, row, right) for left, row, right in places}

    def _add_products(self, code: IndentedBuffer, term: int) -> None:
        """Adds the products of one term of the strips to all the sums."""
        for side, own in zip(self._sides, ("down", "across")):
            for number in range(side.quads):
                place = f"u32({own} + {term * side.pitch + number * _SIDE})"
                code.writeline(f"let {side.name}_quad{number} = {side.name}_strip[{place}];")
        for name, (left, row, right) in self._sums.items():
            code.writeline(f"{name} = fma(vec4(left_quad{left}[{row}]), right_quad{right}, {name});")

    def _fetch(self, code: IndentedBuffer, declaration: str, start: str) -> None:
        """Loads a work-item's part of the strips that begin at the term ``start``."""
        for side in self._sides:
            for number, (term, quad) in enumerate(side.copied):
                places = (f"{side.name}_start + 4 * {quad} + {component}" for component in range(4))
                loads = ", ".join(f"{side.name}({_BATCH}, {place}, {start} + {term})" for place in places)
                code.writeline(f"{declaration}{side.name}{number} = vec4({loads});")

    def _finish_quad(self) -> IndentedBuffer:
        code, product, text = IndentedBuffer(), self._product, self.grid.printed
        position = text(ravel(product.in_result_order(_BATCH, _ROW, _COLUMN), product.size))
        code.writeline(f"if ({_ROW} >= {text(product.rows)} || {_COLUMN} >= {text(product.columns)}) {{ return; }}")
        if self.grid.mapping.vector > 1:
            code.writeline(f"finish(index_t(natural_t({position}) / 4), sums);")
        else:
            count = f"min(4, {text(product.columns)} - {_COLUMN})"
            with braces(code, f"for (var at: index_t = 0; at < {count}; at++)"):
                code.writeline(f"finish({position} + at, sums[u32(at)]);")
        return code
