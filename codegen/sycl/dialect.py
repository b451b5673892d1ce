"""How SYCL spells types, constants, pointwise ops and index expressions."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy.printing.precedence import PRECEDENCE
from torch.utils._sympy import functions
from torch.utils._sympy.printers import CppPrinter

TYPES = {
    torch.bool: "bool",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.uint8: "uint8_t",
    torch.uint16: "uint16_t",
    torch.uint32: "uint32_t",
    torch.uint64: "uint64_t",
    torch.float16: "sycl::half",
    torch.bfloat16: "ext::bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
ATOMIC_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)

# In the tables, the operands have been cast to their common type, whose name is {T}.
_UNARY_MATH = """acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 lgamma log log10 log1p log2
    rsqrt sin sinh sqrt tan tanh"""
_ROUNDING = {"ceil": "ceil", "floor": "floor", "round": "rint", "trunc": "trunc"}

# Integer operands are converted to float first.
FLOAT_OPS = {
    **{name: f"sycl::{name}({{0}})" for name in _UNARY_MATH.split()},
    **{name: f"sycl::{name}({{0}}, {{1}})" for name in ("atan2", "copysign", "hypot", "nextafter", "pow")},
    **dict.fromkeys(("truediv", "div_rn", "int_truediv"), "{0} / {1}"),
    **{name: f"sycl::{function}({{0}})" for name, function in _ROUNDING.items()},
    "reciprocal": "1 / {0}",
    "sigmoid": "1 / (1 + sycl::exp(-{0}))",
}
ARITHMETIC_OPS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    **dict.fromkeys(("mul", "mul_rn"), "{0} * {1}"),
    "fma": "{0} * {1} + {2}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "identity": "{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "relu": "ext::maximum({0}, {T}(0))",
    "maximum": "ext::maximum({0}, {1})",
    "minimum": "ext::minimum({0}, {1})",
    **dict.fromkeys(("and_", "bitwise_and"), "{0} & {1}"),
    **dict.fromkeys(("or_", "bitwise_or"), "{0} | {1}"),
    **dict.fromkeys(("xor", "bitwise_xor"), "{0} ^ {1}"),
    "bitwise_not": "~{0}",
    **dict.fromkeys(("lshift", "bitwise_left_shift"), "ext::shift_left({0}, {1})"),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), "ext::shift_right({0}, {1})"),
}
DIVISIONS = {
    "truncdiv": "ext::trunc_div({0}, {1})",
    "floordiv": "ext::floor_div({0}, {1})",
    **dict.fromkeys(("mod", "fmod"), "ext::trunc_mod({0}, {1})"),
    "remainder": "ext::floor_mod({0}, {1})",
}
PREDICATES = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "!{0} != !{1}",
    "logical_not": "!{0}",
    "isnan": "{0} != {0}",
    "isinf": "{0} == ext::inf || {0} == -ext::inf",
    "signbit": "{0} < 0",
}
# These take the place of the entries above for one kind of operand.
FOR_FLOATS = {
    "abs": "sycl::fabs({0})",
    "fma": "sycl::fma({0}, {1}, {2})",
    "signbit": "sycl::signbit({0})",
    "truncdiv": "sycl::trunc({0} / {1})",
    "floordiv": "sycl::floor({0} / {1})",
}
FOR_BOOLS = {"bitwise_not": "!{0}"}
TO_INTEGER = {f"{name}_to_int": name for name in _ROUNDING}

ACCUMULATORS = {
    "sum": "Sum",
    "prod": "Product",
    "xor_sum": "Xor",
    "any": "Any",
    "max": "Max",
    "min": "Min",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "welford_reduce": "Welford",
    "welford_combine": "Welford",
}


def literal(value: Any, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        number = int(value)
        return "INT64_MIN" if number == -(2**63) else f"{number}{'u' * (number >= 2**63)}"
    real = float(value)
    if dtype == torch.float32 and abs(real) > torch.finfo(dtype).max:  # A literal must not overflow its type.
        real = ctypes.c_float(real).value
    if math.isfinite(real):
        return f"{real!r}{'f' * (dtype == torch.float32)}"
    return "ext::nan" if math.isnan(real) else f"{'-' * (real < 0)}ext::inf"


class IndexPrinter(CppPrinter):
    """Writes integer expressions in the kernel's ``index_t``. The host computes the expressions that hold floats."""

    TERMS = (
        *(sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, sympy.Pow, sympy.Min, sympy.Max, sympy.Abs, sympy.Mod),
        *(sympy.core.relational.Relational, sympy.And, sympy.Or),
        *(functions.FloorDiv, functions.ModularIndexing, functions.Mod, functions.PythonMod, functions.Where),
        *(functions.Min, functions.Max, functions.Identity),
    )

    def __init__(self, narrows: Callable[[sympy.Expr], bool]) -> None:
        """``narrows`` picks the dividends to cast to 32 bits, because vector units can divide those by a constant."""
        super().__init__()
        self._narrows = narrows

    def _call(self, function: str, *args: sympy.Expr) -> str:
        return f"ext::{function}<index_t>({', '.join(map(self._print, args))})"

    def _divided(self, operator: str, function: str, a: sympy.Expr, b: sympy.Expr) -> str:
        if not (a.is_nonnegative and b.is_nonnegative):
            return self._call(function, a, b)
        if b.is_Integer and b < 2**31 and self._narrows(a):
            return f"ext::{'div32' if operator == '/' else 'mod32'}({self._print(a)}, {b})"
        return f"({self.stringify((a, b), f' {operator} ', PRECEDENCE['Atom'] - 0.5)})"

    def _folded(self, function: str, expr: sympy.Expr) -> str:
        first, *rest = expr.args
        return self._call(function, first, expr.func(*rest))

    def _print_Integer(self, expr: sympy.Expr) -> str:
        return literal(expr, torch.int64)

    def _print_FloorDiv(self, expr: sympy.Expr) -> str:
        return self._divided("/", "floor_div", *expr.args)

    def _print_Mod(self, expr: sympy.Expr) -> str:
        return self._divided("%", "floor_mod", *expr.args)

    _print_PythonMod = _print_Mod

    def _print_ModularIndexing(self, expr: sympy.Expr) -> str:
        value, divisor, modulus = expr.args
        return self._divided("%", "floor_mod", functions.FloorDiv(value, divisor), modulus)

    def _print_Min(self, expr: sympy.Expr) -> str:
        return self._folded("minimum", expr)

    def _print_Max(self, expr: sympy.Expr) -> str:
        return self._folded("maximum", expr)

    def _print_Abs(self, expr: sympy.Expr) -> str:
        return self._call("maximum", expr.args[0], -expr.args[0])

    def _print_Pow(self, expr: sympy.Expr) -> str:
        return f"({self.stringify([expr.base] * int(expr.exp), '*', PRECEDENCE['Mul'])})"
