"""How SYCL spells types, constants, pointwise ops and index expressions."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.clike import dialect
from inductor_ext.codegen.clike.dialect import Dialect, IndexPrinter, Value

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

_UNARY_MATH = """acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log10 log1p
    log2 rsqrt sin sinh sqrt tan tanh trunc"""
_FLOAT_OPS = {
    **{name: f"sycl::{name}({{0}})" for name in _UNARY_MATH.split()},
    **{name: f"sycl::{name}({{0}}, {{1}})" for name in ("atan2", "copysign", "hypot", "nextafter", "pow")},
    **dict.fromkeys(dialect.TRUE_DIVISIONS, "{0} / {1}"),
    "round": "sycl::rint({0})",
    "reciprocal": "1 / {0}",
    "sigmoid": "1 / (1 + sycl::exp(-{0}))",
}
_OTHER_OPS = {
    **dialect.OPERATORS,
    "abs": "{0} < 0 ? -{0} : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "relu": "ext::maximum({0}, {T}(0))",
    "maximum": "ext::maximum({0}, {1})",
    "minimum": "ext::minimum({0}, {1})",
    **dict.fromkeys(dialect.LEFT_SHIFTS, "ext::shift_left({0}, {1})"),
    **dict.fromkeys(dialect.RIGHT_SHIFTS, "ext::shift_right({0}, {1})"),
    "truncdiv": "ext::trunc_div({0}, {1})",
    "floordiv": "ext::floor_div({0}, {1})",
    **dict.fromkeys(("mod", "fmod"), "ext::trunc_mod({0}, {1})"),
    "remainder": "ext::floor_mod({0}, {1})",
    "isnan": "{0} != {0}",
    "isinf": "{0} == ext::inf || {0} == -ext::inf",
}
# These take the place of the entries above for one kind of operand.
_FOR_FLOATS = {
    **_FLOAT_OPS,
    "abs": "sycl::fabs({0})",
    "fma": "sycl::fma({0}, {1}, {2})",
    "signbit": "sycl::signbit({0})",
    "truncdiv": "sycl::trunc({0} / {1})",
    "floordiv": "sycl::floor({0} / {1})",
}
_FOR_BOOLS = {"bitwise_not": "!{0}"}


def _literal(value: Any, dtype: torch.dtype) -> str:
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


class Sycl(Dialect):
    name, types, float_ops, other_ops = "SYCL", TYPES, _FLOAT_OPS, _OTHER_OPS
    atomic_types = (torch.int32, torch.int64, torch.float32, torch.float64)

    def operation(self, name: str, dtype: torch.dtype, operands: list[Value]) -> str:
        special = _FOR_FLOATS if dtype.is_floating_point else _FOR_BOOLS if dtype == torch.bool else {}
        return (special.get(name) or _OTHER_OPS[name]).format(*operands, T=TYPES[dtype])

    def constant(self, value: Any, dtype: torch.dtype) -> str:
        text = _literal(value, dtype)
        is_bare = dtype in (torch.bool, torch.int32, torch.float32, torch.float64) and text[0] not in "-e"
        return text if is_bare else f"{TYPES[dtype]}({text})"

    def cast(self, value: Value, dtype: torch.dtype) -> str:
        if value.dtype == dtype:
            return value.text
        if compute_dtype(dtype) != dtype:
            return f"{TYPES[dtype]}({self.cast(value, torch.float32)})"
        # Through int64, a float outside a narrow integer's range wraps around as it does in eager.
        is_narrow_integer = not dtype.is_floating_point and dtype != torch.bool and dtype.itemsize < 4
        return (
            f"{TYPES[dtype]}({f'int64_t({value})' if value.dtype.is_floating_point and is_narrow_integer else value})"
        )

    def bitcast(self, value: Value, dtype: torch.dtype) -> str:
        return f"sycl::bit_cast<{TYPES[dtype]}>({value})"

    def select(self, condition: Any, if_true: Any, if_false: Any) -> str:
        return f"{condition} ? {if_true} : {if_false}"

    def declaration(self, type_name: str, variable: Any, text: str, may_change: bool = False) -> str:
        return f"{type_name} {variable} = {text};"

    def converted(self, text: str, type_name: str) -> str:
        return text


SYCL = Sycl()


class SyclIndexPrinter(IndexPrinter):
    def __init__(self, narrows: Callable[[sympy.Expr], bool]) -> None:
        """``narrows`` picks the dividends to cast to 32 bits, because vector units can divide those by a constant."""
        super().__init__()
        self._narrows = narrows

    def _call(self, function: str, *args: sympy.Expr) -> str:
        return f"ext::{function}<index_t>({', '.join(map(self._print, args))})"

    def _divided_naturals(self, operator: str, a: sympy.Expr, b: sympy.Expr) -> str:
        if b.is_Integer and b < 2**31 and self._narrows(a):
            return f"ext::{'div32' if operator == '/' else 'mod32'}({self._print(a)}, {b})"
        return super()._divided_naturals(operator, a, b)

    def _print_Integer(self, expr: sympy.Expr) -> str:
        return _literal(expr, torch.int64)
