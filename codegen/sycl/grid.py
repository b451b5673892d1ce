"""Writes the variables that tell a work-item which row it computes, and the index expressions that use them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import sympy
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import IndentedBuffer, sympy_dot, sympy_index_symbol, sympy_product
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from inductor_ext.codegen.common.arithmetic import unravel
from inductor_ext.codegen.common.target import SyclTarget
from inductor_ext.codegen.sycl import scalars
from inductor_ext.codegen.sycl.dialect import IndexPrinter
from inductor_ext.codegen.sycl.mapping import GROUP_ITEMS, Mapping, Owner
from inductor_ext.codegen.sycl.space import Space

_SLOW, _FAST = sympy_index_symbol("xslow"), sympy_index_symbol("xfast")
_INT32_LIMIT = 2**31 - 2 * GROUP_ITEMS  # The grid and the loops run past the end by up to one work-group.


class Grid:
    def __init__(self, kernel: Kernel[Any], space: Space, mapping: Mapping, target: SyclTarget) -> None:
        self._kernel = kernel
        self._target = target
        self.space = space
        self.mapping = mapping
        self.host_arguments: dict[str, str] = {}  # It maps each expression that the wrapper computes to its parameter.
        variables = list(space.row_dims)
        count = len(variables) - mapping.fast_dims
        self._axes = {_SLOW: variables[:count], _FAST: variables[count:]}
        self.ranges = space.dims | {axis: sympy_product(self._sizes(axis)) for axis in self._axes}
        # The CPU compiler assumes that an int32 offset may wrap around, and then gathers where it could load a vector.
        self._prefers_int64 = self.needs_int64 = target.is_host

    @property
    def items(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.ranges[_SLOW], self.ranges[_FAST] * self.mapping.lanes

    @property
    def held_trips(self) -> int | None:
        """How many elements of a row each work-item computes, or None if it cannot hold that many."""
        lanes, length = self.mapping.lanes, self.space.length
        fits = lanes > 1 and len(self.space.loop_dims) == 1 and self._target.can_hold_row(length)
        return math.ceil(length / lanes) if fits else None

    def _sizes(self, axis: sympy.Symbol) -> list[sympy.Expr]:
        return [self.space.dims[each] for each in self._axes[axis]]

    def text(self, index: sympy.Expr | int) -> str:
        index = V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), self.space.dims)
        return self._printed(self._joined(index))

    def may_skip_masked_load(self, index: sympy.Expr) -> bool:
        """Whether the driver may miscompile a masked load at ``index``, which it can if no lane's variable is in it."""
        of_lanes = self._axes[_FAST] if self.mapping.lanes == 1 else list(self.space.loop_dims)[-1:]
        return self._target.is_host and not V.graph.sizevars.simplify_with_ranges(index, self.space.dims).has(*of_lanes)

    def _printed(self, index: sympy.Expr) -> str:
        self.needs_int64 = self.needs_int64 or not self._fits_int32(index)
        printer = IndexPrinter(lambda dividend: self._prefers_int64 and self._fits_int32(dividend))
        return printer.doprint(self._kernel.rename_indexing(scalars.without_floats(index, self._from_host)))

    def host_argument(self, python: str) -> str:
        """Returns the name of an int64 parameter, for which the wrapper passes the value of ``python``."""
        return self.host_arguments.setdefault(python, f"host{len(self.host_arguments)}")

    def _from_host(self, term: sympy.Basic) -> sympy.Basic:
        name = self.host_argument(f"int({scalars.python(term)})")
        if not isinstance(term, sympy.Expr):
            return sympy.Ne(sympy.Symbol(name, integer=True), 0)
        return sympy.Symbol(name, integer=True, nonnegative=term.is_nonnegative or None)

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
        """Whether no step of ``index`` can overflow int32. Symbolic sizes always get int64, which needs no guard."""
        limits = {symbol: self.ranges.get(symbol, symbol) for symbol in index.free_symbols}
        if not all(limit.is_Integer and limit > 0 for limit in limits.values()):
            return False
        ranges = {symbol: ValueRanges(0, limit - 1) for symbol, limit in limits.items()}
        terms = [each for each in sympy.preorder_traversal(index) if each.is_Add or each.is_Mul or each.is_Integer]
        bounds = [bound_sympy(term, ranges) for term in terms if term.is_integer]
        return all(each.lower > -_INT32_LIMIT and each.upper < _INT32_LIMIT for each in bounds)

    def place(self, code: IndentedBuffer) -> None:
        """Writes the work-item's position.

        The work-items of a row past the end return at once. All of them do, so none is left waiting for another.
        """
        owner = self.mapping.owner
        code.writeline("auto item = ext::this_item();")
        if owner is Owner.ITEM:
            positions = {_SLOW: "item.get_global_id(0)", _FAST: "item.get_global_id(1)"}
        else:
            code.writeline(f"auto group = item.{'get_sub_group' if owner is Owner.SUB_GROUP else 'get_group'}();")
            code.writeline("index_t lane = group.get_local_linear_id();")
            within = f" * {self.mapping.group[0]} + group.get_group_linear_id()" if owner is Owner.SUB_GROUP else ""
            positions = {_SLOW: f"item.get_group(0){within}"}
        for (axis, position), step in zip(positions.items(), self.mapping.group):
            size = self.ranges[axis]
            if not self._axes[axis] and step == 1:
                continue
            code.writeline(f"index_t {axis} = {position};")
            limit = self._printed(size)
            if not (size / step).is_integer:
                code.writeline(f"if ({axis} >= {limit}) return;")
            sizes = self._sizes(axis)
            for variable, value in zip(self._axes[axis], unravel(axis, sizes, range(len(sizes)))):
                code.writeline(f"index_t {variable} = {self._printed(value)};")

    @contextlib.contextmanager
    def loops(self, code: IndentedBuffer) -> Iterator[None]:
        """Opens the loops over a row. The work-items that share the row share out the innermost loop."""
        dims = [(variable, self._printed(size)) for variable, size in self.space.loop_dims.items()]
        brackets = [(f"for (index_t {each} = 0; {each} < {size}; ++{each}) {{", "}") for each, size in dims]
        if self.mapping.lanes > 1:
            variable, size = dims[-1]
            body = f"[&](index_t {variable}, index_t trip) {{"
            # Only some lanes run the last iteration of the innermost loop. Without a barrier before the outer loop goes
            # on, Intel's CPU driver assumes that all lanes added equally many terms, and gets a variance's count wrong.
            # The barrier can go once every supported driver counts each lane's terms.
            rejoin = " sycl::group_barrier(item.get_sub_group());" if len(dims) > 1 else ""
            brackets[-1] = f"ext::share_out<{self.mapping.lanes}>(lane, {size}, {body}", "});" + rejoin
        with contextlib.ExitStack() as stack:
            for opening, closing in brackets or [("{", "}")]:
                code.writeline(opening)
                stack.callback(code.writeline, closing)
                stack.enter_context(code.indent())
            yield
