"""Moves to the host the float64 arithmetic whose result is the same for every element of a launch.

Python's floats are doubles, so even a float32 graph computes ratios of sizes, such as the scale of a resize, in
float64. Many GPUs have no such type, and float32 would round differently from eager. So the wrapper computes
these scalars in Python, and passes each to the kernel in the type in which it is used.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import OpsValue, V
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

from inductor_ext.codegen.clike import dialect, host_math

MODULE = "host_math"  # The generated wrapper imports ``host_math`` under this name.

_SIZES = (SymT.SIZE, SymT.UNBACKED_INT, SymT.PRECOMPUTED_SIZE)
_LONGEST_TEXT = 4000  # An operand that is used twice is spelled twice, so a text could otherwise double with each op.


def is_real(term: sympy.Basic) -> bool:
    """Whether the value of ``term`` is a float, and not an integer or a truth value."""
    return isinstance(term, sympy.Expr) and not term.is_integer


def is_uniform(term: sympy.Basic) -> bool:
    """Whether ``term`` depends on sizes alone, and so not on the element."""
    return all(symbol_is_type(symbol, _SIZES) for symbol in term.free_symbols)


def without_floats(term: sympy.Basic, argument: Callable[[sympy.Basic], sympy.Basic]) -> sympy.Basic:
    """Replaces each integer that comes from floats, such as ``int(1.5 * s)``, with the result of ``argument``."""
    parts = [
        part
        for part in sympy.preorder_traversal(term)
        if any(map(is_real, part.args)) and not is_real(part) and is_uniform(part)
    ]
    outermost = [part for part in parts if not any(other != part and other.has(part) for other in parts)]
    return term.xreplace({part: argument(part) for part in outermost})


class HostPrinter(PythonPrinter):
    """Writes an expression over sizes as Python."""

    TERMS = (
        *dialect.IndexPrinter.TERMS,
        *(sympy.Number, functions.ToFloat, functions.FloatTrueDiv, functions.IntTrueDiv),
        *(functions.TruncToInt, functions.FloorToInt, functions.CeilToInt),
    )

    def _print_Float(self, expr: sympy.Expr) -> str:
        return _number(float(expr)) if expr >= 0 else f"({_number(float(expr))})"

    def _print_ToFloat(self, expr: sympy.Expr) -> str:
        return f"float({self._print(expr.args[0])})"

    def _print_FloatTrueDiv(self, expr: sympy.Expr) -> str:
        return _applied("truediv", *map(self._print, expr.args))

    _print_IntTrueDiv = _print_FloatTrueDiv


def python(term: sympy.Basic) -> str:
    return HostPrinter().doprint(V.graph.sizevars.remove_precomputed_replacements(term))


def _number(value: float) -> str:
    return repr(value) if abs(value) < float("inf") else f"float('{value}')"


def _applied(name: str, *operands: str) -> str:
    return f"{MODULE}.apply({name!r}, {', '.join(operands)})"


def is_host_float(name: str) -> bool:
    """Whether the buffer is an input that holds one double on the CPU, as a Python float does with dynamic shapes."""
    graph = V.graph
    # The kernel itself may overwrite an input that is mutated or donated.
    is_read_only = name not in graph.mutated_inputs and name not in graph.scheduler.name_to_donated_buffer
    is_scalar_input = name in graph.graph_inputs and graph.is_unspec_arg(name)
    return is_scalar_input and is_read_only and graph.get_dtype(name) == torch.float64


@dataclass(frozen=True)
class _Scalar:
    """A float64 or an int64 that the wrapper can compute, and that the kernel has not needed yet."""

    python: str
    dtype: torch.dtype
    in_kernel: Callable[[], Any] | None = None  # If the kernel can compute the value with no argument, this writes it.

    def as_float64(self) -> "_Scalar":
        return self if self.dtype == torch.float64 else _Scalar(f"float({self.python})", torch.float64)


class HostScalars(DefaultHandler):
    """Wraps the handler that writes a kernel, and withholds from it the ops that the host can compute.

    That handler's ``from_host(python, dtype)`` gives the value of an expression of the wrapper.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def _in_kernel(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return tuple(map(self._in_kernel, x))
        if isinstance(x, OpsValue):  # A loader that runs outside a loop body wraps the result of a masked load.
            return self._in_kernel(x.value)
        if not isinstance(x, _Scalar):
            return x
        return x.in_kernel() if x.in_kernel else self._inner.from_host(x.python, x.dtype)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in dialect.TO_INTEGER and isinstance(args[0], _Scalar) and args[0].dtype == torch.float64:
            return self.to_dtype(self._default(dialect.TO_INTEGER[name], args[:1], {}), *args[1:], **kwargs)
        if name in host_math.OPS and args and all(isinstance(each, _Scalar) for each in args):
            is_float = any(each.dtype == torch.float64 for each in args)
            # Integers stay in the kernel, unless they come from floats and so may become floats again.
            suits = is_float or (name in host_math.INTEGER_OPS and not all(each.in_kernel for each in args))
            text = _applied(name, *((each.as_float64() if is_float else each).python for each in args))
            if suits and len(text) < _LONGEST_TEXT:
                if name in dialect.PREDICATES:
                    return self._inner.from_host(text, torch.bool)
                return _Scalar(text, torch.float64 if is_float else torch.int64)
        keywords = {key: self._in_kernel(value) for key, value in kwargs.items()}
        return getattr(self._inner, name)(*self._in_kernel(args), **keywords)

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> Any:
        write = functools.partial(self._inner.constant, value, dtype)
        if dtype not in (torch.float64, torch.int64):
            return write()
        return _Scalar(_number(float(value) if dtype.is_floating_point else int(value)), dtype, write)

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Any:
        expr = sympy.sympify(expr)
        write = functools.partial(self._inner.index_expr, expr, dtype)
        if not is_uniform(expr):
            return write()
        if is_real(expr):
            return self.to_dtype(_Scalar(f"float({python(expr)})", torch.float64), dtype)
        if dtype not in (torch.float64, torch.int64):
            return write()
        return _Scalar(f"{'float' if dtype.is_floating_point else 'int'}({python(expr)})", dtype, write)

    value_expr = index_expr

    def load(self, name: str, index: sympy.Expr) -> Any:
        if index == 0 and is_host_float(name):
            return _Scalar(f"{name}.item()", torch.float64)
        return self._inner.load(name, index)

    def to_dtype(self, x: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, _Scalar) or (dtype != torch.float64 and (x.dtype == torch.int64 or dtype == torch.uint64)):
            return self._default("to_dtype", (x, dtype, *args), kwargs)
        if dtype == torch.float64:
            return x.as_float64()
        if dtype == torch.bool:
            return self._inner.from_host(f"{x.python} != 0", dtype)
        if dtype.is_floating_point:
            rounds = args[1] if args[1:] else kwargs.get("use_compute_types", True)
            return self._inner.to_dtype(self._inner.from_host(x.python, torch.float32), dtype, torch.float32, rounds)
        whole = _Scalar(f"{MODULE}.to_int64({x.python})", torch.int64)
        return whole if dtype == torch.int64 else self.to_dtype(whole, dtype)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        return self._inner.masked(self._in_kernel(mask), lambda: self._in_kernel(body()), self._in_kernel(other))
