"""Writes the variables that tell a work-item which row it computes, and the index expressions that use them."""

import abc
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import IndentedBuffer, sympy_dot, sympy_index_symbol, sympy_product
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from inductor_ext.codegen.clike import scalars
from inductor_ext.codegen.clike.dialect import Dialect, IndexPrinter, Value
from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import unravel
from inductor_ext.codegen.common.target import WorkGroupTarget

# The rows lie on two axes. The variable of an axis is the flat position within the dimensions that it spans.
SLOW, FAST = sympy_index_symbol("xslow"), sympy_index_symbol("xfast")
INT32_LIMIT = 2**31 - 16 * GROUP_ITEMS  # The grid and the loops run past the end by a few work-groups' worth.


class Grid(abc.ABC):
    dialect: Dialect
    _printer: IndexPrinter

    def __init__(self, kernel: Kernel[Any], space: Space, mapping: Mapping, target: WorkGroupTarget) -> None:
        self._kernel = kernel
        self._target = target
        self.space = space
        self.mapping = mapping
        self.component = 0  # The statements that are being written compute this row of the work-item's vector.
        self.needs_int64 = False
        self.host_arguments: dict[str, str] = {}  # It maps each expression that the wrapper computes to its parameter.
        variables = list(space.row_dims)
        count = len(variables) - mapping.fast_dims
        self._axes = {SLOW: variables[:count], FAST: variables[count:]}
        self.ranges = space.dims | {axis: sympy_product(self._sizes(axis)) for axis in self._axes}

    @abc.abstractmethod
    def place(self, code: IndentedBuffer) -> None:
        """Writes the work-item's position."""

    @abc.abstractmethod
    def repeat(self, code: IndentedBuffer, statements: IndentedBuffer) -> None:
        """Runs ``statements`` for each element of the row that falls to this work-item."""

    @property
    def held_trips(self) -> int:
        """How many elements of a row each work-item computes, or zero if it cannot hold that many."""
        lanes, length = self.mapping.lanes, self.space.length
        fits = lanes > 1 and len(self.space.loop_dims) == 1 and self._target.can_hold_row(length, lanes)
        return math.ceil(length / lanes) if fits else 0

    def components(self) -> Iterator[int]:
        """Makes each row of the work-item's vector the current one in turn."""
        for component in range(self.mapping.vector):
            self.component = component
            yield component

    def _sizes(self, axis: sympy.Symbol) -> list[sympy.Expr]:
        return [self.space.dims[each] for each in self._axes[axis]]

    def unravel(self, code: IndentedBuffer, flat: sympy.Expr, dims: dict[sympy.Symbol, sympy.Expr]) -> None:
        """Declares the variables of ``dims`` as the coordinates of the position ``flat``."""
        self.ranges |= dims
        for variable, value in zip(dims, unravel(flat, list(dims.values()), range(len(dims)))):
            code.writeline(self.dialect.declaration("index_t", variable, self.printed(value)))

    def located(self, index: sympy.Expr | int) -> sympy.Expr:
        """Returns ``index``, simplified and in terms of the variables that ``place`` declares."""
        return self._joined(V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), self.space.dims))

    def text(self, index: sympy.Expr | int) -> str:
        return self.printed(self.located(index))

    def printed(self, index: sympy.Expr) -> str:
        self.needs_int64 = self.needs_int64 or not self._fits_int32(index)
        return self._printer.doprint(self._kernel.rename_indexing(self._less_the_hosts_share(index)))

    def _less_the_hosts_share(self, index: sympy.Expr) -> sympy.Basic:
        """Puts parameters in the place of the parts of ``index`` that the wrapper computes."""
        return scalars.without_floats(index, self._from_host)

    def _parameter(self, python: str, is_natural: bool) -> sympy.Symbol:
        return sympy.Symbol(self.host_argument(python), integer=True, nonnegative=is_natural or None)

    def host_argument(self, python: str) -> str:
        """Returns the name of an int64 parameter, for which the wrapper passes the value of ``python``."""
        return self.host_arguments.setdefault(python, f"host{len(self.host_arguments)}")

    def host_value(self, python: str) -> Value:
        return Value(self.host_argument(python), torch.int64)

    def _from_host(self, term: sympy.Basic) -> sympy.Basic:
        is_number = isinstance(term, sympy.Expr)
        parameter = self._parameter(f"int({scalars.python(term)})", is_number and bool(term.is_nonnegative))
        return parameter if is_number else sympy.Ne(parameter, 0)

    def _joined(self, index: sympy.Expr) -> sympy.Expr:
        """Rewrites ``index`` in terms of whole grid axes, so that the compiler sees which loads are adjacent."""
        for axis, variables in self._axes.items():
            if len(variables) > 1:
                sizes, step = self._sizes(axis), index.coeff(variables[-1])
                flat = sympy_dot(variables, [sympy_product(sizes[dim + 1 :]) for dim in range(len(sizes))])
                rest = index - sympy.expand(step * flat)
                index = index if rest.has(*variables) else rest + step * axis
        return index

    def _fits_int32(self, index: sympy.Expr) -> bool:
        """Whether no step of ``index`` can overflow int32. Symbolic sizes get int64, which needs no guard."""
        limits = {symbol: self.ranges.get(symbol, symbol) for symbol in index.free_symbols}
        if not all(limit.is_Integer and limit > 0 for limit in limits.values()):
            return False
        ranges = {symbol: ValueRanges(0, limit - 1) for symbol, limit in limits.items()}
        terms = [each for each in sympy.preorder_traversal(index) if each.is_Add or each.is_Mul or each.is_Integer]
        bounds = [bound_sympy(term, ranges) for term in terms if term.is_integer]
        return all(each.lower > -INT32_LIMIT and each.upper < INT32_LIMIT for each in bounds)
