"""Writes the statements in which WGSL differs from the other dialect: memory accesses, masks and checks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import DeferredLine, Kernel
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.body import Accumulator, Body, Branch
from inductor_ext.codegen.clike.dialect import COMPARISONS, Value
from inductor_ext.codegen.common.arithmetic import known_divisor
from inductor_ext.codegen.vulkan import accumulators
from inductor_ext.codegen.vulkan.bindings import Bindings, element_type
from inductor_ext.codegen.vulkan.dialect import STORED_TYPES, TYPES, WGSL
from inductor_ext.codegen.vulkan.grid import VulkanGrid
from inductor_ext.codegen.vulkan.homes import place_of

_Store = tuple[sympy.Expr, Value, list[str]]  # It holds a position, the value, and the conditions for storing it.

_SHORT_BRANCH = 32  # A masked body of up to this many statements is computed whatever its mask says.


@dataclass(frozen=True)
class _Index(Value):
    """An int64 that is the value of an index expression."""

    expression: sympy.Expr = sympy.S.Zero


def _as_index(operand: Any) -> sympy.Expr | None:
    if isinstance(operand, _Index):
        return operand.expression
    number = operand.known if isinstance(operand, Value) and operand.dtype == torch.int64 else operand
    return sympy.Integer(number) if type(number) is int and abs(number) < 2**30 else None


def _divided(expression: sympy.Expr, divisor: int) -> sympy.Expr:
    return sympy.Add(*(term / divisor for term in sympy.Add.make_args(expression)))


class VulkanBody(Body):
    """wgpu keeps every access inside its buffer, so a load with a bad index gives a useless value and does no harm."""

    dialect = WGSL
    _grid: VulkanGrid

    def __init__(self, kernel: Kernel[Any], grid: VulkanGrid, bindings: Bindings) -> None:
        super().__init__(kernel, grid)
        self._bindings = bindings
        self._unwritten: defaultdict[str, list[_Store]] = defaultdict(list)
        self._checking_blocks: list[Any] = []

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        expr = sympy.sympify(expr)
        if dtype != torch.int64 or expr.is_Integer or not expr.is_integer:
            return super().index_expr(expr, dtype)
        constant, varying = expr.as_coeff_Add()
        if abs(constant) >= 2**30:  # It is added apart, or else all the indices of the shader would need int64.
            return self._default("add", (self.index_expr(varying, dtype), int(constant)), {})
        located = self._grid.located(expr)
        return _Index(WGSL.converted(self._grid.printed(located), "i64"), dtype, expression=located)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """Compares indices without widening them. Masks do that for every element, and a GPU is slow in int64."""
        if name in COMPARISONS and any(isinstance(each, _Index) for each in args):
            left, right = map(_as_index, args)
            if left is not None and right is not None:
                return self._compared(name, left - right)
        return super()._default(name, args, kwargs)

    def _compared(self, name: str, difference: sympy.Expr) -> Value:
        """Compares an index with zero. ``4*v - 3 >= 0`` becomes ``v >= 1``, which a vector's components then share."""
        constant, varying = difference.as_coeff_Add()
        divisor = known_divisor(varying, self._grid.mapping.vector) if name not in ("eq", "ne") else 1
        bound = (math.ceil if name in ("ge", "lt") else math.floor)(-constant / divisor)
        return self.let(torch.bool, f"({self._grid.printed(_divided(varying, divisor))}) {COMPARISONS[name]} {bound}")

    def _place(self, name: str, index: sympy.Expr) -> tuple[str, sympy.Expr]:
        home, offset = place_of(name)
        return home, self._grid.located(index) + offset

    def _width(self, home: str) -> int:
        """Returns how many elements of ``home`` a vector holds. Eight halves travel as four pairs of them."""
        if self._grid.mapping.vector == 1 or not self._bindings.has_vectors(home):
            return 1
        return self._grid.mapping.vector if V.graph.get_dtype(home) == torch.float16 else 4

    def _in_vectors(self, home: str, position: sympy.Expr) -> tuple[sympy.Expr, int] | None:
        """Returns the vector that holds an element and its place there, if all work-items agree on that place."""
        (constant, varying), width = position.as_coeff_Add(), self._width(home)
        if width == 1 or varying == 0 or known_divisor(varying, width) < width:
            return None
        return _divided(varying, width) + constant // width, int(constant % width)

    def _element(self, home: str, position: sympy.Expr, width: int = 1) -> str:
        # WGSL rejects a constant index that is negative, which only a masked load can have.
        text = self._grid.printed(max(position, sympy.S.Zero) if position.is_Integer else position)
        return f"{self._bindings.variable(home, width)}[u32({text})]"

    def _read(self, name: str, index: sympy.Expr) -> str:
        self._kernel.args.input(name)
        (home, position), dtype = self._place(name, index), V.graph.get_dtype(name)
        if found := self._in_vectors(home, position):
            (number, place), width = found, self._width(home)
            vector = self.let(dtype, self._element(home, number, width), element_type(home, width))
            if width == 8:
                return f"unpack2x16float({vector}[{place // 2}])[{place % 2}]"
            element = f"{vector}[{place}]"
        else:
            element = self._element(home, position)
        return _converted(element, STORED_TYPES[dtype], TYPES[dtype])

    def _write(self, name: str, index: sympy.Expr, value: Value, is_atomic: bool) -> None:
        """Collects the stores of a work-item's vector, and writes them together."""
        self._kernel.args.output(name)
        home, position = self._place(name, index)
        self._unwritten[name].append((position, value, self._grid.liveness + ["lane == 0"] * self.is_once_per_row))
        if len(self._unwritten[name]) == self._grid.mapping.vector:
            self.code.writelines([DeferredLine(name, line) for line in self._stores(home, self._unwritten.pop(name))])

    def _stores(self, home: str, stores: Sequence[_Store]) -> list[str]:
        (positions, values, conditions), width = zip(*stores), self._width(home)
        first, *_ = places = [self._in_vectors(home, each) for each in positions]
        vectors = []
        if first and places == [(first[0] + at // width, at % width) for at in range(len(places))]:
            for number, at in enumerate(range(0, len(places), width)):
                vectors.append(f"{self._element(home, first[0] + number, width)} = {_packed(values[at : at + width])};")
        if vectors and not any(conditions):
            return vectors
        scalars = [_only_if(own, f"{self._element(home, at)} = {_stored(value)};") for at, value, own in stores]
        if not vectors:
            return scalars
        whole = _only_if([*conditions[0], *conditions[-1]], " ".join(vectors))
        return [f"{whole} else {{", *(f"    {line}" for line in scalars), "}"]

    def write_effect(self, condition: str, statement: str) -> None:
        """Writes a statement that runs where ``condition`` holds, in the rows that exist."""
        self._checking_blocks += self._blocks
        self.code.writeline(_only_if([f"({condition})", *self._grid.liveness], statement))

    def _fail_unless(self, condition: str, code: int) -> None:
        self.write_effect(f"!({condition})", f"fail({code}u);")

    def _taken_if(self, mask: Value, branch: Branch, inner: Value, other: Value) -> Value:
        """Writes a short body with no branch, so that its loads overlap and a vector's components can share them."""
        if branch in self._checking_blocks or len(branch.code._lines) > _SHORT_BRANCH:
            return super()._taken_if(mask, branch, inner, other)
        self.code.splice(branch.code)
        self._blocks[-1].computed |= branch.computed
        return self.where(mask, inner, other)

    def _array(self, name: str, dtype: torch.dtype, length: int) -> str:
        return f"var {name}: array<{TYPES[dtype]}, {length}>;"

    def _barrier(self) -> str:
        return "storageBarrier();"

    def _accumulation(self, accumulator: Accumulator, terms: list[str]) -> tuple[str, str]:
        return accumulators.accumulation(accumulator, terms)

    def _merge(self, accumulator: Accumulator) -> None:
        self.code.writelines(list(accumulators.merges(accumulator, self._grid.mapping.lanes, self._grid.lanes_apart)))

    def _result(self, accumulator: Accumulator, part: str) -> str:
        return accumulators.result(accumulator, part)


def _converted(text: str, source: str, wanted: str) -> str:
    return text if source == wanted else f"{wanted}({text})"


def _stored(value: Value) -> str:
    return _converted(value.text, TYPES[value.dtype], STORED_TYPES[value.dtype])


def _packed(values: Sequence[Value]) -> str:
    pairs = (f"pack2x16float(vec2({low}, {high}))" for low, high in zip(values[::2], values[1::2]))
    return f"vec4({', '.join(pairs if len(values) == 8 else map(_stored, values))})"


def _only_if(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {{ {statement} }}" if conditions else statement
