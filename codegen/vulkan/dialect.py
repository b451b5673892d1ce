"""How WGSL spells types, constants, pointwise ops and index expressions. The functions are in ``prelude.wgsl``."""

import ctypes
import math
from typing import Any

import sympy
import torch

from inductor_ext.codegen.clike import dialect
from inductor_ext.codegen.clike.dialect import Dialect, IndexPrinter, Value

# WGSL has no integers of fewer than 32 bits, and float16 is optional. Such a value is held in a wider type.
TYPES = {
    torch.bool: "bool",
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.int32), "i32"),
    torch.int64: "i64",
    **dict.fromkeys((torch.float16, torch.float32), "f32"),
}
STORED_TYPES = TYPES | {torch.bool: "i32", torch.float16: "f16"}

_FLOAT_OPS = {
    **{name: f"{name}({{0}})" for name in dialect.ROUNDINGS},
    **dict.fromkeys(dialect.TRUE_DIVISIONS, "divide({0}, {1})"),
    "reciprocal": "divide(1.0, {0})",
    "sqrt": "square_root({0})",
    "rsqrt": "divide(1.0, square_root({0}))",
    "exp": "exponential({0})",
    "exp2": "exponential2({0})",
    "expm1": "exponential_minus_1({0})",
    "log": "natural_logarithm({0})",
    "log2": "logarithm({0}, 1.0, 1.442695041)",
    "log10": "logarithm({0}, 0.3010299957, 0.4342944819)",
    "log1p": "logarithm_of_1_plus({0})",
    "pow": "power({0}, {1})",
    "sin": "sine_and_cosine({0}).x",
    "cos": "sine_and_cosine({0}).y",
    "tan": "tangent({0})",
    "tanh": "hyperbolic_tangent({0})",
    "sigmoid": "sigmoid({0})",
    "erf": "error_function({0})",
    "copysign": "copy_sign({0}, {1})",
}
_OTHER_OPS = {
    **dialect.OPERATORS,
    "abs": "abs({0})",
    "sign": "{T}({0} > 0) - {T}({0} < 0)",
    "relu": "maximum_{T}({0}, 0)",
    "maximum": "maximum_{T}({0}, {1})",
    "minimum": "minimum_{T}({0}, {1})",
    **dict.fromkeys(dialect.LEFT_SHIFTS, "shift_left_{T}({0}, {1}, {bits})"),
    **dict.fromkeys(dialect.RIGHT_SHIFTS, "shift_right_{T}({0}, {1}, {bits})"),
    "truncdiv": "trunc_div_{T}({0}, {1})",
    "floordiv": "floor_div_{T}({0}, {1})",
    **dict.fromkeys(("mod", "fmod"), "trunc_mod_{T}({0}, {1})"),
    "remainder": "floor_mod_{T}({0}, {1})",
    **dict.fromkeys(("isnan", "isinf"), "false"),
}
# These take the place of the entries above for one kind of operand.
_FOR_FLOATS = {
    **_FLOAT_OPS,
    **{name: f"({{0}} {sign} {{1}}) & !either_is_nan({{0}}, {{1}})" for name, sign in dialect.COMPARISONS.items()},
    "ne": "({0} != {1}) | either_is_nan({0}, {1})",
    "neg": "negated({0})",
    "abs": "copy_sign({0}, 1.0)",
    "sign": "select(f32({0} > 0) - f32({0} < 0), 0.0, is_nan({0}))",
    "fma": "multiply_add({0}, {1}, {2})",
    "signbit": "has_sign({0})",
    "isnan": "is_nan({0})",
    "isinf": "is_inf({0})",
    "truncdiv": "trunc(divide({0}, {1}))",
    "floordiv": "floor(divide({0}, {1}))",
    **dict.fromkeys(("mod", "fmod"), "float_remainder({0}, {1})"),
    "remainder": "floor_remainder({0}, {1})",
}
_FOR_BOOLS = {
    **dialect.LOGIC,
    **{name: template for name, template in dialect.BITWISE.items() if "^" not in template},
    "bitwise_not": "!{0}",
}
# Eager rounds the result of each of these, so the driver must not merge it with the next op.
_ROUNDED = ("add", "sub", "mul", "mul_rn", "square")
_CANCELLING = ("sub", "truncdiv", "floordiv", *dialect.TRUE_DIVISIONS)
_ARITHMETIC = (*_ROUNDED, "fma", "neg", "abs", "bitwise_not")


def _float_operation(name: str, operands: list[Value], is_constant: bool) -> str:
    """Writes an op on floats. A subtrahend or a divisor is hidden, or the driver would fold ``x - x``."""
    if name == "ne" and operands[0] == operands[1]:
        return f"is_nan({operands[0]})"
    texts = [each.text for each in operands]
    if is_constant or (name in _CANCELLING and not operands[-1].known):
        texts[-1] = f"opaque({texts[-1]})"
    text = (_FOR_FLOATS.get(name) or _OTHER_OPS[name]).format(*texts, T="f32")
    return f"opaque({text})" if name in _ROUNDED else text


class Wgsl(Dialect):
    name, types, float_ops, other_ops = "Vulkan", TYPES, _FLOAT_OPS, _OTHER_OPS

    def operation(self, name: str, dtype: torch.dtype, operands: list[Value]) -> str:
        if name in dialect.LOGIC or (dtype == torch.bool and name in _FOR_BOOLS):
            return _FOR_BOOLS[name].format(*(f"({self.cast(each, torch.bool)})" for each in operands))
        if dtype == torch.bool:  # WGSL has no arithmetic on bools.
            text = self.operation(name, torch.int32, [Value(f"i32({each})", torch.int32) for each in operands])
            return text if name in dialect.PREDICATES else f"({text}) != 0"
        is_constant = name in _ARITHMETIC and all(each.known is not None for each in operands)
        if dtype.is_floating_point:
            return _float_operation(name, operands, is_constant)
        texts = [each.text for each in operands]
        if is_constant:  # WGSL rejects a constant expression that overflows.
            texts[0] = f"({texts[0]} ^ {TYPES[dtype]}(scalars.zero))"
        text = _OTHER_OPS[name].format(*texts, T=TYPES[dtype], bits=8 * dtype.itemsize)
        return text if name in dialect.PREDICATES else wrapped(text, dtype)

    def constant(self, value: Any, dtype: torch.dtype) -> str:
        if dtype == torch.bool:
            return "true" if value else "false"
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            number = (int(value) - limits.min) % (1 << limits.bits) + limits.min
            return f"lowest_{TYPES[dtype]}()" if number == limits.min < -(2**15) else f"{TYPES[dtype]}({number})"
        real = ctypes.c_float(value).value
        if real == 0:  # The driver would take any product with a zero that it can see for zero.
            return "from_bits(0u)" if math.copysign(1, real) > 0 else "from_bits(0x80000000u)"
        if math.isfinite(real):
            return f"{real:.9g}f" if real > 0 else f"negated({-real:.9g}f)"
        return "nan()" if math.isnan(real) else "infinity()" if real > 0 else "negated(infinity())"

    def cast(self, value: Value, dtype: torch.dtype) -> str:
        source = value.dtype
        if source == dtype or (source, dtype) == (torch.float16, torch.float32):
            return value.text
        if dtype == torch.float16:
            return f"round_to_half({self.cast(value, torch.float32)})"
        if dtype == torch.bool:
            return f"(magnitude({value}) != 0u)" if source.is_floating_point else f"({value} != 0)"
        if value.known is not None and math.isfinite(value.known):
            return self.constant(value.known, dtype)
        if dtype == torch.float32:  # The driver would turn a product with a converted bool into a selection.
            return f"opaque(f32({value}))"
        if dtype == torch.int64 and TYPES[source] == "i32":
            return f"widened_i32({value})"
        # Through int64, a float outside a narrow integer's range wraps around as it does in eager.
        text = f"i64({value})" if source.is_floating_point and dtype.itemsize < 4 else value.text
        return wrapped(f"{TYPES[dtype]}({text})", dtype)

    def bitcast(self, value: Value, dtype: torch.dtype) -> str:
        if value.dtype == dtype or not (value.dtype.is_floating_point or dtype.is_floating_point):
            return self.cast(value, dtype)
        if value.dtype == torch.float16:
            return wrapped(f"i32(pack2x16float(vec2({value}, 0.0)))", dtype)
        if dtype.is_floating_point:
            bits = f"bitcast<u32>({value})"
            return f"from_bits({bits})" if dtype == torch.float32 else f"unpack2x16float({bits} ^ scalars.zero).x"
        return f"bitcast<i32>({value})"

    def select(self, condition: Any, if_true: Any, if_false: Any) -> str:
        return f"select({if_false}, {if_true}, {condition})"

    def declaration(self, type_name: str, variable: Any, text: str, may_change: bool = False) -> str:
        return f"{'var' if may_change else 'let'} {variable}: {type_name} = {text};"

    def converted(self, text: str, type_name: str) -> str:
        return f"widened_index_t({text})" if type_name == "i64" else f"{type_name}({text})"


WGSL = Wgsl()


def wrapped(text: str, dtype: torch.dtype) -> str:
    """Makes an i32 overflow as a narrower integer type does. Values of other types stay as they are."""
    if dtype == torch.uint8:
        return f"(({text}) & 255)"
    return f"wrapped({text}, {32 - 8 * dtype.itemsize}u)" if dtype in (torch.int8, torch.int16) else text


class WgslIndexPrinter(IndexPrinter):
    def _call(self, function: str, *args: sympy.Expr) -> str:
        return f"{function}_index_t({', '.join(map(self._print, args))})"

    def _divided_naturals(self, operator: str, a: sympy.Expr, b: sympy.Expr) -> str:
        """Divides without signs, which takes fewer instructions."""
        return f"index_t(natural_t({self._print(a)}) {operator} natural_t({self._print(b)}))"

    def _print_Integer(self, expr: sympy.Expr) -> str:
        return str(expr) if abs(expr) < 2**31 else WGSL.constant(expr, torch.int64)

    def _print_Float(self, expr: sympy.Expr) -> str:
        """Writes 0.0 as 0. Sympy counts it as an integer, and no other float is left in an index."""
        return str(int(expr))

    def _print_Relational(self, expr: sympy.Expr) -> str:
        """Brackets a comparison, or WGSL would take a ``<`` and a later ``>`` for the brackets of a template."""
        return f"({super()._print_Relational(expr)})"

    def _print_Quotient(self, expr: sympy.Expr) -> str:
        dividend, divisor, reciprocal = map(self._print, expr.args)
        return f"divided_by_size({dividend}, {divisor}, scalars.{reciprocal})"

    def _print_Where(self, expr: sympy.Expr) -> str:
        return WGSL.select(*map(self._print, expr.args))
