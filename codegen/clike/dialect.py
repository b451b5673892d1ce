"""What the dialects spell alike, and what each of them has to spell for itself."""

import abc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy.printing.precedence import PRECEDENCE
from torch.utils._sympy import functions
from torch.utils._sympy.printers import CppPrinter

ROUNDINGS = ("ceil", "floor", "round", "trunc")
TO_INTEGER = {f"{name}_to_int": name for name in ROUNDINGS}
TRUE_DIVISIONS = ("truediv", "div_rn", "int_truediv")
DIVISIONS = ("truncdiv", "floordiv", "mod", "fmod", "remainder")
LEFT_SHIFTS, RIGHT_SHIFTS = ("lshift", "bitwise_left_shift"), ("rshift", "bitwise_right_shift")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LOGIC = {"logical_and": "{0} && {1}", "logical_or": "{0} || {1}", "logical_xor": "!{0} != !{1}", "logical_not": "!{0}"}
PREDICATES = {*COMPARISONS, *LOGIC, "isnan", "isinf", "signbit"}

# In a template, the operands have been cast to their common type, whose name is {T}.
BITWISE = {
    **dict.fromkeys(("and_", "bitwise_and"), "{0} & {1}"),
    **dict.fromkeys(("or_", "bitwise_or"), "{0} | {1}"),
    **dict.fromkeys(("xor", "bitwise_xor"), "{0} ^ {1}"),
    "bitwise_not": "~{0}",
}
OPERATORS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    **dict.fromkeys(("mul", "mul_rn"), "{0} * {1}"),
    "fma": "{0} * {1} + {2}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "identity": "{0}",
    **{name: f"{{0}} {sign} {{1}}" for name, sign in COMPARISONS.items()},
    **BITWISE,
    **LOGIC,
    "signbit": "{0} < 0",
}

# The prelude of each dialect has an accumulator of each of these names.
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


@dataclass(frozen=True)
class Value:
    text: str
    dtype: torch.dtype
    known: bool | int | float | None = None

    def __str__(self) -> str:
        return self.text


class Dialect(abc.ABC):
    name: str
    # The name of each type that a kernel can hold.
    types: Mapping[torch.dtype, str]
    # The types to which a kernel can add atomically.
    atomic_types: Collection[torch.dtype] = ()
    # The templates of the ops that convert integer operands to float first, and those of all other ops.
    float_ops: Mapping[str, str]
    other_ops: Mapping[str, str]

    @abc.abstractmethod
    def operation(self, name: str, dtype: torch.dtype, operands: list[Value]) -> str:
        """Writes an op of the tables. The operands have the type ``dtype``."""

    @abc.abstractmethod
    def constant(self, value: Any, dtype: torch.dtype) -> str:
        """Writes a number so that it can stand as the operand of any operator."""

    @abc.abstractmethod
    def cast(self, value: Value, dtype: torch.dtype) -> str:
        """Converts a value as eager does."""

    @abc.abstractmethod
    def bitcast(self, value: Value, dtype: torch.dtype) -> str:
        """Takes the bits of a value for those of another type of the same size."""

    @abc.abstractmethod
    def select(self, condition: Any, if_true: Any, if_false: Any) -> str:
        """Chooses between two values of one type."""

    @abc.abstractmethod
    def declaration(self, type_name: str, variable: Any, text: str, may_change: bool = False) -> str:
        """Writes the statement that declares a variable with the value ``text``."""

    @abc.abstractmethod
    def converted(self, text: str, type_name: str) -> str:
        """Converts an integer expression to the type of the variable that it will be assigned to."""


class IndexPrinter(CppPrinter):
    """Writes integer expressions in the kernel's ``index_t``. The host computes the expressions that hold floats."""

    TERMS = (
        *(sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, sympy.Pow, sympy.Min, sympy.Max, sympy.Abs, sympy.Mod),
        *(sympy.core.relational.Relational, sympy.And, sympy.Or),
        *(functions.FloorDiv, functions.ModularIndexing, functions.Mod, functions.PythonMod, functions.Where),
        *(functions.Min, functions.Max, functions.Identity),
    )

    def _call(self, function: str, *args: sympy.Expr) -> str:
        """Calls a function of the dialect's prelude."""
        raise NotImplementedError

    def _divided_naturals(self, operator: str, a: sympy.Expr, b: sympy.Expr) -> str:
        """Writes the quotient or the remainder of two numbers that are not negative."""
        return f"({self.stringify((a, b), f' {operator} ', PRECEDENCE['Atom'] - 0.5)})"

    def _divided(self, operator: str, function: str, a: sympy.Expr, b: sympy.Expr) -> str:
        are_natural = a.is_nonnegative and b.is_nonnegative
        return self._divided_naturals(operator, a, b) if are_natural else self._call(function, a, b)

    def _folded(self, function: str, expr: sympy.Expr) -> str:
        first, *rest = expr.args
        return self._call(function, first, expr.func(*rest))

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
