"""Prints the indices of a tile kernel so that LLVM does not compute them in 16 bits.

LLVM narrows the division of a value that it knows to be small, and then packs two narrow additions into one
instruction. On sm_90, ptxas can lose an operand of that instruction. A zero that the compiler cannot see through hides
how small the value is.
"""

import re
from collections.abc import Callable

import sympy
from torch._inductor.codegen.triton import TritonPrinter
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

# A tile kernel's grid has one axis, so the position on the second is always zero, which the compiler does not know.
_SECOND_AXIS = sympy.Symbol("tl.program_id(1)", integer=True, nonnegative=True)
HIDDEN_ZERO = 16 * _SECOND_AXIS  # adding a multiple of 16 keeps what Triton knows of an index's alignment


class IndexPrinter(TritonPrinter):
    """Adds the hidden zero to each tile that is divided and may be small."""

    def __init__(self, is_tile: Callable[[sympy.Symbol], bool]) -> None:
        super().__init__()
        self._is_tile = is_tile
        self._large = {"program", str(_SECOND_AXIS)}  # names that may exceed 16 bits, for all that the compiler knows

    def note_variable(self, name: str, definition: str) -> None:
        """Records whether the compiler must assume that a new variable is large, so that it needs no hidden zero."""
        is_undivided = not re.search(r"%|//|div_floor|remainder", definition)
        has_large_term = is_undivided and not self._large.isdisjoint(re.findall(r"\w+", definition))
        if has_large_term or definition.endswith(str(_SECOND_AXIS)):
            self._large.add(name)

    def _dividend(self, value: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        if not divisor.is_Integer or divisor >= 1 << 16 or not any(map(self._is_tile, value.free_symbols)):
            return value
        is_shift = int(divisor).bit_count() == 1 and value.is_nonnegative
        terms = [term.as_coeff_Mul()[1] for term in sympy.Add.make_args(value)]
        is_large = any(term.is_Symbol and term.name in self._large for term in terms)
        return value if is_shift or is_large else value + HIDDEN_ZERO

    def _widened(self, division: sympy.Expr) -> sympy.Expr:
        value, divisor = division.args
        return division.func(self._dividend(value, divisor), divisor, evaluate=False)

    def _print_FloorDiv(self, expr: sympy.Expr) -> str:
        return super()._print_FloorDiv(self._widened(expr))

    def _print_Mod(self, expr: sympy.Expr) -> str:
        return super()._print_Mod(self._widened(expr))

    def _print_PythonMod(self, expr: sympy.Expr) -> str:
        return super()._print_PythonMod(self._widened(expr))

    def _print_ModularIndexing(self, expr: sympy.Expr) -> str:
        value, divisor, modulus = expr.args
        quotient = value if divisor == 1 else FloorDiv(value, divisor, evaluate=False)
        if (wide := self._dividend(quotient, modulus)) != quotient:
            expr = ModularIndexing(wide, sympy.S.One, modulus, evaluate=False)
        elif divisor != 1:
            expr = ModularIndexing(self._dividend(value, divisor), divisor, modulus, evaluate=False)
        return super()._print_ModularIndexing(expr)
