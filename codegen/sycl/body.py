"""Writes the statements of a kernel, as Inductor's loop bodies call for them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import DeferredLine, Kernel
from torch._inductor.utils import DeferredLineBase, IndentedBuffer, generate_assert, sympy_index_symbol
from torch._inductor.virtualized import V

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.sycl import scalars
from inductor_ext.codegen.sycl.dialect import ACCUMULATORS, TYPES
from inductor_ext.codegen.sycl.grid import Grid
from inductor_ext.codegen.sycl.mapping import Owner
from inductor_ext.codegen.sycl.pointwise import POINTWISE_OPS, PointwiseOps, Value, cast

OPS = POINTWISE_OPS | {"load", "store", "reduction", "store_reduction", "index_expr", "value_expr", "check_bounds"}

_LONG_SUM = 1024  # A float32 sum is compensated if a work-item adds more terms than this.


@dataclass(eq=False)
class _Block:
    """A C++ scope."""

    code: IndentedBuffer = field(default_factory=IndentedBuffer)
    computed: dict[tuple[torch.dtype, str], Value] = field(default_factory=dict)
    stored: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class _Loop(_Block):
    """One pass over a row, with the accumulators that it fills."""

    accumulators: dict[Any, str] = field(default_factory=dict)
    results: list[Callable[[], None]] = field(default_factory=list)


class _Branch(_Block):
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
        self._blocks = [_Block()]
        self._loop = _Loop()
        self._numbers = itertools.count()
        self._held: dict[str, Value] = {}
        self._held_and_read: set[str] = set()
        self.errors: list[str] = []

    @property
    def code(self) -> IndentedBuffer:
        return self._blocks[-1].code

    def in_loop(self) -> contextlib.AbstractContextManager[None]:
        """Sends statements into the current loop. Until that loop ends, all other statements are put before it."""
        return self._inside(self._loop)

    def end_loop(self) -> None:
        loop, self._loop = self._loop, _Loop()
        if not loop.code:
            return
        with self._grid.loops(self.code):
            self.code.splice(loop.code)
        if self._grid.mapping.owner is not Owner.ITEM:
            self.code.writelines([f"{name}.merge(group);" for name in loop.accumulators.values()])
        for store_result in loop.results:
            store_result()

    @contextlib.contextmanager
    def _inside(self, block: _Block) -> Iterator[None]:
        self._blocks.append(block)
        yield
        self._blocks.pop()

    def let(self, dtype: torch.dtype, text: str) -> Value:
        for block in self._blocks:
            if (dtype, text) in block.computed:
                return block.computed[dtype, text]
        value = self._blocks[-1].computed[dtype, text] = Value(f"v{next(self._numbers)}", dtype)
        self.code.writeline(f"{TYPES[dtype]} {value} = {text};")
        return value

    def require(self, condition: str, message: str) -> None:
        """Writes a check. A work-item that fails goes on, since others may wait for it, but touches no more memory."""
        if message not in self.errors:
            self.errors.append(message)
        self.code.writeline(f"ok &= ext::require({condition}, error, {self.errors.index(message) + 1});")

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        expr = sympy.sympify(expr)
        if expr.is_Integer:
            return self.constant(int(expr), dtype)
        return self.let(compute_dtype(dtype), self._grid.text(expr))

    def from_host(self, python: str, dtype: torch.dtype) -> Value:
        """Passes in a value that the wrapper computes. Every scalar parameter is an int64, so a float comes as bits."""
        if not dtype.is_floating_point:
            return self.let(dtype, self._grid.host_argument(python))
        width = 8 * dtype.itemsize
        bits = self._grid.host_argument(f"{scalars.MODULE}.float{width}_bits({python})")
        return self.let(dtype, f"sycl::bit_cast<{TYPES[dtype]}>(int{width}_t({bits}))")

    def indirect_indexing(self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        limit = self._grid.text(size)
        if wrap_neg:
            x = self.let(torch.int64, f"{x} < 0 ? int64_t({x}) + {limit} : {x}")
        if generate_assert(check):
            self.require(f"0 <= {x} && {x} < {limit}", f"index out of bounds for a dimension of size {size}")
        index = sympy_index_symbol(f"tmp{next(self._numbers)}")
        self.code.writeline(f"index_t {index} = {x};")
        self._grid.ranges[index] = sympy.sympify(size)
        return index

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        index, limit = self._grid.text(expr), self._grid.text(size)
        if tests := [f"0 <= {index}"] * lower + [f"{index} < {limit}"] * upper:
            self.require(" && ".join(tests), f"index out of bounds for a dimension of size {size}")

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        with self._inside(branch := _Branch()):
            inner = body()
        result = Value(f"v{next(self._numbers)}", inner.dtype)
        self.code.writeline(f"{TYPES[result.dtype]} {result} = {self._typed(other, result.dtype)};")
        self.code.writeline(f"if ({mask}) {{")
        with self.code.indent():
            self.code.splice(branch.code)
            self.code.writeline(f"{result} = {inner};")
        self.code.writeline("}")
        return result

    def load(self, name: str, index: sympy.Expr) -> Value:
        for block in reversed(self._blocks):
            if name in block.stored:  # The scheduler fuses a read only with the write of the same element.
                return block.stored[name]
        if name in self._held and self._loop in self._blocks:
            self._held_and_read.add(name)
            return self._held[name]
        if name in self._kernel.store_buffer_names:
            self._kernel.must_keep_buffers.add(name)  # This work-item stored the buffer in an earlier loop.
        stored = V.graph.get_dtype(name)
        element = f"{self._kernel.args.input(name)}[{self._grid.text(index)}]"
        if isinstance(self._blocks[-1], _Branch) and self._grid.may_skip_masked_load(sympy.sympify(index)):
            element = f"ext::load_in_each_lane({element})"
        text = cast(Value(element, stored), compute_dtype(stored))
        return self.let(compute_dtype(stored), f"ok ? {text} : 0" if self.errors else text)

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> None:
        kernel, dtype = self._kernel, V.graph.get_dtype(name)
        overwritten = V.graph.scheduler.name_to_buf[name].get_mutations()
        kernel.store_buffer_names.add(name)
        if mode is None:
            kept = value if value.dtype == compute_dtype(dtype) else self.to_dtype(value, dtype)
            self._blocks[-1].stored.update(dict.fromkeys([name, *overwritten], kept))
            if self._loop in self._blocks and not overwritten and self._grid.held_trips:
                self._hold(name, kept)
        if name in V.graph.removed_buffers:
            return
        target = f"{kernel.args.output(name)}[{self._grid.text(index)}]"
        text = cast(value, dtype)
        line = f"{target} = {text};" if mode is None else f"ext::atomically({target}) += {text};"
        conditions = ["ok"] * bool(self.errors)
        if self._grid.mapping.lanes > 1 and self._loop not in self._blocks:
            conditions.append("lane == 0")
            if overwritten or name in kernel.args.inplace_buffers:
                self.code.writeline("sycl::group_barrier(group);")  # The other lanes still read the old value.
        self.code.writeline(DeferredLine(name, f"if ({' && '.join(conditions)}) {line}" if conditions else line))

    def _hold(self, name: str, value: Value) -> None:
        """Keeps the row in a private array, in case a later loop reads it."""

        def if_read(line: str) -> _Optional:
            return _Optional(lambda: name in self._held_and_read, line)

        row = f"row{next(self._numbers)}"
        self._held[name] = Value(f"{row}[trip]", value.dtype)
        self._blocks[0].code.writeline(if_read(f"{TYPES[value.dtype]} {row}[{self._grid.held_trips}];"))
        self.code.writeline(if_read(f"{row}[trip] = {value};"))

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        wide, kind = compute_dtype(src_dtype), ACCUMULATORS[reduction_type]
        terms = list(value) if isinstance(value, (tuple, list)) else [value]
        parameters, arguments = TYPES[wide], [cast(term, wide) for term in terms]
        if kind.startswith("Arg"):
            position = terms[1].text if terms[1:] else self._grid.text(self._grid.space.position_in_row)
            parameters, arguments = f"{parameters}, index_t", [arguments[0], position]
        elif kind == "Sum" and wide == torch.float32 and self._may_be_long():
            kind = "LongSum"
        key = (kind, parameters, *arguments)
        if key not in self._loop.accumulators:
            name = self._loop.accumulators[key] = f"acc{next(self._numbers)}"
            self._blocks[0].code.writeline(f"ext::{kind}<{parameters}> {name};")
            self.code.writeline(f"{name}.add({', '.join(arguments)});")
        name = self._loop.accumulators[key]
        if kind == "Welford":
            return tuple(Value(f"{name}.{part}()", wide) for part in ("mean", "m2", "weight"))
        return Value(f"int64_t({name}.value)", torch.int64) if kind.startswith("Arg") else Value(f"{name}.value", wide)

    def store_reduction(self, name: str, index: sympy.Expr, value: Value) -> None:
        self._loop.results.append(lambda: self.store(name, index, value))

    def _may_be_long(self) -> bool:
        return hint(self._grid.space.length) > _LONG_SUM * self._grid.mapping.lanes
