"""Spares a shader the divisions by symbolic sizes, each of which takes a GPU some twenty instructions."""

from collections.abc import Callable

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Mod, ModularIndexing, PythonMod

from inductor_ext.codegen.clike import scalars


class Quotient(sympy.Function):
    """A division as a multiplication, of a dividend that is not negative, a divisor, and the host's ``reciprocal``."""

    is_integer = is_nonnegative = True


def without_divisions(index: sympy.Basic, from_host: Callable[[str, bool], sympy.Symbol]) -> sympy.Basic:
    """Has the host compute each division of sizes, and turns a division by a size into a ``Quotient``.

    ``from_host`` gets a Python expression and whether its value is known not to be negative, and returns a parameter.
    """

    def quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
        reciprocal = from_host(f"{scalars.MODULE}.reciprocal({scalars.python(b)})", True)
        return Quotient(rewritten(a), rewritten(b), reciprocal)

    def rewritten(term: sympy.Basic) -> sympy.Basic:
        if not isinstance(term, (FloorDiv, ModularIndexing, Mod, PythonMod)):
            return term.func(*map(rewritten, term.args)) if term.args else term
        if scalars.is_uniform(term):
            return from_host(scalars.python(term), _is_natural(term))
        *dividend, divisor = term.args
        value = FloorDiv(*dividend) if isinstance(term, ModularIndexing) else dividend[0]
        if divisor.is_number or not scalars.is_uniform(divisor) or not (_is_natural(value) and _is_natural(divisor)):
            return (FloorDiv if isinstance(term, FloorDiv) else PythonMod)(rewritten(value), rewritten(divisor))
        whole = quotient(value, divisor)
        return whole if isinstance(term, FloorDiv) else rewritten(value) - rewritten(divisor) * whole

    is_static = not any(map(scalars.is_uniform, index.free_symbols))
    return index if is_static or not index.has(FloorDiv, ModularIndexing, Mod, PythonMod) else rewritten(index)


def _is_natural(term: sympy.Expr) -> bool:
    """Whether ``term`` is known not to be negative. Inductor knows that of some sizes for which sympy does not."""
    if scalars.is_uniform(term):
        return V.graph.sizevars.statically_known_geq(term, 0)
    sizes = [each for each in term.free_symbols if scalars.is_uniform(each) and not each.is_nonnegative]
    known = {
        each: sympy.Dummy(integer=True, nonnegative=True)
        for each in sizes
        if V.graph.sizevars.statically_known_geq(each, 0)
    }
    return bool(term.xreplace(known).is_nonnegative)
