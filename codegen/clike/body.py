"""Writes the statements of a kernel, as Inductor's loop bodies call for them."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import DeferredLineBase, IndentedBuffer, generate_assert, sympy_index_symbol
from torch._inductor.virtualized import V

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.clike import scalars
from inductor_ext.codegen.clike.dialect import ACCUMULATORS, Value
from inductor_ext.codegen.clike.grid import Grid
from inductor_ext.codegen.clike.pointwise import PointwiseOps
from inductor_ext.codegen.common.arithmetic import hint

# Every dialect has these ops, besides those in its tables.
OPS = {
    *("constant", "where", "to_dtype", "to_dtype_bitcast", "index_expr", "value_expr", "check_bounds"),
    *("load", "store", "reduction", "store_reduction"),
}

_LONG_SUM = 1024  # A float32 sum is compensated if a work-item adds more terms than this.


@dataclass(eq=False)
class Block:
    """A scope of the kernel's source."""

    code: IndentedBuffer = field(default_factory=IndentedBuffer)
    computed: dict[tuple[torch.dtype, str], Value] = field(default_factory=dict)
    # Its keys are a buffer's name, and a component of the work-item's vector.
    stored: dict[tuple[str, int], Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Accumulator:
    name: str
    kind: str  # It names a type of the prelude.
    dtype: torch.dtype  # This is the type of its terms.


@dataclass(eq=False)
class _Loop(Block):
    """One pass over a row, with the accumulators that it fills and the stores of their results."""

    accumulators: dict[Any, Accumulator] = field(default_factory=dict)
    results: list[tuple[int, str, sympy.Expr, Value]] = field(default_factory=list)


class Branch(Block):
    """A scope that only some work-items enter."""


class _Optional(DeferredLineBase):
    def __init__(self, is_needed: Callable[[], bool], line: str) -> None:
        super().__init__(line)
        self._is_needed = is_needed

    def __call__(self) -> str | None:
        return self.line if self._is_needed() else None

    def _new_line(self, line: str) -> "_Optional":
        return _Optional(self._is_needed, line)


class Body(PointwiseOps):
    def __init__(self, kernel: Kernel[Any], grid: Grid) -> None:
        self._kernel = kernel
        self._grid = grid
        self._blocks = [Block()]
        self._loop = _Loop()
        self._numbers = itertools.count()
        self._held: dict[str, Value] = {}
        self._held_and_read: set[str] = set()
        self.errors: list[str] = []

    @abc.abstractmethod
    def _read(self, name: str, index: sympy.Expr) -> str:
        """Returns an expression for an element of a buffer, in the type in which kernels compute."""

    @abc.abstractmethod
    def _write(self, name: str, index: sympy.Expr, value: Value, is_atomic: bool) -> None:
        """Stores ``value``, which has the buffer's type, or adds it."""

    @abc.abstractmethod
    def _fail_unless(self, condition: str, code: int) -> None:
        """Reports the error with this number. A work-item that fails goes on, since others may wait for it."""

    @abc.abstractmethod
    def _array(self, name: str, dtype: torch.dtype, length: int) -> str:
        """Returns the declaration of a work-item's private array."""

    @abc.abstractmethod
    def _barrier(self) -> str:
        """Returns the statement at which the lanes of a row wait for each other."""

    @abc.abstractmethod
    def _accumulation(self, accumulator: Accumulator, terms: list[str]) -> tuple[str, str]:
        """Returns the declaration of an accumulator, and the statement that adds ``terms`` to it."""

    @abc.abstractmethod
    def _merge(self, accumulator: Accumulator) -> None:
        """Gives each lane of a row the result of the whole row."""

    @abc.abstractmethod
    def _result(self, accumulator: Accumulator, part: str) -> str:
        """Returns an expression for the ``value`` of an accumulator, its ``position``, or a part of Welford's."""

    @property
    def code(self) -> IndentedBuffer:
        return self._blocks[-1].code

    @property
    def is_once_per_row(self) -> bool:
        """Whether the current statement is outside the loops, where all the lanes of a row have the same values."""
        return self._grid.mapping.lanes > 1 and self._loop not in self._blocks

    def in_loop(self) -> contextlib.AbstractContextManager[None]:
        """Sends statements into the current loop. Until that loop ends, all other statements are put before it."""
        return self.inside(self._loop)

    def end_loop(self) -> None:
        loop, self._loop = self._loop, _Loop()
        if not loop.code:
            return
        self._grid.repeat(self.code, loop.code)
        for accumulator in loop.accumulators.values() if self._grid.mapping.lanes > 1 else ():
            self._merge(accumulator)
        for component, name, index, value in loop.results:
            self._grid.component = component
            self.store(name, index, value)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self._blocks.append(block)
        yield
        self._blocks.pop()

    def let(self, dtype: torch.dtype, text: str, type_name: str | None = None) -> Value:
        for block in self._blocks:
            if (dtype, text) in block.computed:
                return block.computed[dtype, text]
        value = self._blocks[-1].computed[dtype, text] = Value(f"v{next(self._numbers)}", dtype)
        self.code.writeline(self.dialect.declaration(type_name or self.dialect.types[dtype], value, text))
        return value

    def require(self, condition: str, message: str) -> None:
        if message not in self.errors:
            self.errors.append(message)
        self._fail_unless(condition, self.errors.index(message) + 1)

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        expr, wide = sympy.sympify(expr), compute_dtype(dtype)
        if expr.is_Integer:
            return self.constant(int(expr), dtype)
        return self.let(wide, self.dialect.converted(self._grid.text(expr), self.dialect.types[wide]))

    def from_host(self, python: str, dtype: torch.dtype) -> Value:
        """Passes in a value that the wrapper computes. Every scalar parameter is an int64, so a float comes as bits."""
        if not dtype.is_floating_point:
            return self.let(dtype, self.dialect.cast(self._grid.host_value(python), dtype))
        bits = self._grid.host_value(f"{scalars.MODULE}.float{8 * dtype.itemsize}_bits({python})")
        as_wide_as_the_float = torch.int64 if dtype == torch.float64 else torch.int32
        return self.to_dtype_bitcast(bits, dtype, as_wide_as_the_float)

    def indirect_indexing(self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        dialect, x = self.dialect, self._typed(x, torch.int64)
        limit = dialect.converted(self._grid.text(size), dialect.types[torch.int64])
        if wrap_neg:
            x = self.let(torch.int64, dialect.select(f"{x} < 0", f"{x} + {limit}", x))
        if generate_assert(check):
            self.require(f"0 <= {x} && {x} < {limit}", f"index out of bounds for a dimension of size {size}")
        index = sympy_index_symbol(f"tmp{next(self._numbers)}")
        self.code.writeline(dialect.declaration("index_t", index, dialect.converted(x.text, "index_t")))
        self._grid.ranges[index] = sympy.sympify(size)
        return index

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        index, limit = self._grid.text(expr), self._grid.text(size)
        if tests := [f"0 <= {index}"] * lower + [f"{index} < {limit}"] * upper:
            self.require(" && ".join(tests), f"index out of bounds for a dimension of size {size}")

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        with self.inside(branch := Branch()):
            inner = body()
        return self._taken_if(self._typed(mask, torch.bool), branch, inner, self._typed(other, inner.dtype))

    def _taken_if(self, mask: Value, branch: Branch, inner: Value, other: Value) -> Value:
        """Returns ``inner``, which ``branch`` computes, where the mask is true, and ``other`` elsewhere."""
        result = Value(f"v{next(self._numbers)}", inner.dtype)
        declaration = self.dialect.declaration(self.dialect.types[result.dtype], result, other.text, may_change=True)
        self.code.writelines([declaration, f"if ({mask}) {{"])
        with self.code.indent():
            self.code.splice(branch.code)
            self.code.writeline(f"{result} = {inner};")
        self.code.writeline("}")
        return result

    def load(self, name: str, index: sympy.Expr) -> Value:
        for block in reversed(self._blocks):
            # The scheduler fuses a read only with the write of the same element.
            if stored := block.stored.get((name, self._grid.component)):
                return stored
        if name in self._held and self._loop in self._blocks:
            self._held_and_read.add(name)
            return self._held[name]
        if name in self._kernel.store_buffer_names:
            self._kernel.must_keep_buffers.add(name)  # This work-item stored the buffer in an earlier loop.
        return self.let(compute_dtype(V.graph.get_dtype(name)), self._read(name, sympy.sympify(index)))

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> None:
        kernel, dtype = self._kernel, V.graph.get_dtype(name)
        overwritten = V.graph.scheduler.name_to_buf[name].get_mutations()
        kernel.store_buffer_names.add(name)
        if mode is None:
            kept = value if value.dtype == compute_dtype(dtype) else self.to_dtype(value, dtype)
            self._blocks[-1].stored |= {(each, self._grid.component): kept for each in (name, *overwritten)}
            if self._loop in self._blocks and not overwritten and self._grid.held_trips:
                self._hold(name, kept)
        if name in V.graph.removed_buffers:
            return
        if self.is_once_per_row and (overwritten or name in kernel.args.inplace_buffers):
            self.code.writeline(self._barrier())  # The other lanes still read the old value.
        self._write(name, sympy.sympify(index), self._typed(value, dtype), is_atomic=mode is not None)

    def _hold(self, name: str, value: Value) -> None:
        """Keeps the row in a private array, in case a later loop reads it."""

        def if_read(line: str) -> _Optional:
            return _Optional(lambda: name in self._held_and_read, line)

        row = f"row{next(self._numbers)}"
        self._held[name] = Value(f"{row}[trip]", value.dtype)
        self._blocks[0].code.writeline(if_read(self._array(row, value.dtype, self._grid.held_trips)))
        self.code.writeline(if_read(f"{row}[trip] = {value};"))

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        wide, kind = compute_dtype(src_dtype), ACCUMULATORS[reduction_type]
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        terms = [self._typed(each, wide).text for each in values]
        if kind.startswith("Arg"):
            position = values[1].text if values[1:] else self._grid.text(self._grid.space.position_in_row)
            terms = [terms[0], self.dialect.converted(position, "index_t")]
        elif kind == "Sum" and wide == torch.float32 and self._may_be_long():
            kind = "LongSum"
        if (key := (kind, wide, *terms)) not in self._loop.accumulators:
            self._loop.accumulators[key] = Accumulator(f"acc{next(self._numbers)}", kind, wide)
            declaration, addition = self._accumulation(self._loop.accumulators[key], terms)
            self._blocks[0].code.writeline(declaration)
            self.code.writeline(addition)
        accumulator = self._loop.accumulators[key]
        if kind == "Welford":
            return tuple(Value(self._result(accumulator, part), wide) for part in ("mean", "m2", "weight"))
        if kind.startswith("Arg"):
            return Value(self._result(accumulator, "position"), torch.int64)
        return Value(self._result(accumulator, "value"), wide)

    def store_reduction(self, name: str, index: sympy.Expr, value: Value) -> None:
        self._loop.results.append((self._grid.component, name, index, value))

    def _may_be_long(self) -> bool:
        return hint(self._grid.space.length) > _LONG_SUM * self._grid.mapping.lanes
