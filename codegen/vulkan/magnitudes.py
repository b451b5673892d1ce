"""Bounds index expressions whose sizes are symbolic, so that one guard can tell that none of them overflows."""

import math
from collections.abc import Mapping

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy import functions

from inductor_ext.codegen.clike.scalars import is_uniform
from inductor_ext.codegen.common.arithmetic import hint


class Magnitudes:
    """Keeps one polynomial in the sizes that is at least as large as every step of every expression added so far."""

    def __init__(self, ranges: Mapping[sympy.Symbol, sympy.Expr]) -> None:
        self._ranges = ranges
        self._coefficients: dict[sympy.Expr, int] = {}

    def add(self, index: sympy.Expr) -> bool:
        """Raises the bound to cover ``index``. It returns false if that depends on the data, and so has no bound."""
        index = V.graph.sizevars.remove_precomputed_replacements(index)
        if free_unbacked_symbols([self._ranges.get(symbol, symbol) for symbol in index.free_symbols]):
            return False
        self._note(self._bound(index))
        return True

    def guard_below(self, limit: int) -> bool:
        """Whether the bound is below ``limit``. If it is, the graph is compiled again for sizes where it is not."""
        bound = sympy.Add(*(factor * term for term, factor in self._coefficients.items()))
        return hint(bound) < limit and V.graph.sizevars.evaluate_expr(sympy.Lt(bound, limit))

    def _note(self, bound: sympy.Expr) -> sympy.Expr:
        for term, factor in sympy.expand(bound).as_coefficients_dict().items():
            self._coefficients[term] = max(self._coefficients.get(term, 0), math.ceil(abs(factor)))
        return bound

    def _bound(self, term: sympy.Basic) -> sympy.Expr:
        """Returns a bound on the magnitude of ``term``, and notes the bounds of the steps that lead to it."""
        if term in self._ranges:
            return self._bound(V.graph.sizevars.remove_precomputed_replacements(self._ranges[term]))
        if term.is_Number:
            return abs(term)
        if term.is_Mul or term.is_Pow:
            return term.func(*map(self._bound, term.args))
        # The host passes in a size, and an integer that comes from floats, so a shader takes no steps to compute them.
        is_passed_in = not term.args or not all(each.is_integer for each in term.args)
        if is_passed_in and is_uniform(term) and term.is_integer:
            return term if term.is_nonnegative else sympy.Abs(term)
        first, *others = (self._note(self._bound(each)) for each in term.args or [sympy.S.One])
        if isinstance(term, (functions.ModularIndexing, functions.Mod, functions.PythonMod, sympy.Mod)):
            return others[-1]
        if isinstance(term, functions.FloorDiv):
            return first / others[0] + 1 if term.args[1].is_Integer else first
        return sympy.Add(first, *others)
