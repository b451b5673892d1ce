"""Writes the ops that compute on values. A half-precision value is a float from its load to its store."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.ops_handler import DefaultHandler

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.sycl import dialect
from inductor_ext.codegen.sycl.dialect import TYPES, literal

_TABLES = dialect.FLOAT_OPS | dialect.ARITHMETIC_OPS | dialect.DIVISIONS | dialect.PREDICATES

POINTWISE_OPS = {*_TABLES, *dialect.TO_INTEGER, "constant", "where", "to_dtype", "to_dtype_bitcast"}


@dataclass(frozen=True)
class Value:
    text: str
    dtype: torch.dtype
    known: bool | int | float | None = None

    def __str__(self) -> str:
        return self.text


def cast(value: Value, dtype: torch.dtype) -> str:
    if value.dtype == dtype:
        return value.text
    if compute_dtype(dtype) != dtype:
        return f"{TYPES[dtype]}({cast(value, torch.float32)})"
    # Through int64, a float outside a narrow integer's range wraps around as it does in eager.
    narrows = (
        value.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool and dtype.itemsize < 4
    )
    return f"{TYPES[dtype]}({f'int64_t({value})' if narrows else value})"


def _common_dtype(operands: tuple[Any, ...]) -> torch.dtype:
    """Returns the type to compute in. Inductor promotes the operands of ATen's ops, but not those in a lowering."""
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in operands if isinstance(each, Value)})
    return torch.float32 if any(isinstance(each, float) for each in operands) and not dtype.is_floating_point else dtype


class PointwiseOps(DefaultHandler, abc.ABC):
    @abc.abstractmethod
    def let(self, dtype: torch.dtype, text: str) -> Value:
        """Returns a variable that holds the value of ``text``."""

    @abc.abstractmethod
    def require(self, condition: str, message: str) -> None:
        """Makes the launch raise unless ``condition`` holds."""

    def _typed(self, operand: Any, dtype: torch.dtype) -> str:
        return cast(operand if isinstance(operand, Value) else self.constant(operand, dtype), dtype)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        if name in dialect.TO_INTEGER:
            return self.to_dtype(self._default(dialect.TO_INTEGER[name], args[:1], {}), *args[1:], **kwargs)
        dtype = _common_dtype(args)
        if name in dialect.TO_INTEGER.values() and not dtype.is_floating_point:
            return args[0]
        if name in dialect.FLOAT_OPS and not dtype.is_floating_point:
            dtype = torch.float32
        operands = [self._typed(each, dtype) for each in args]
        if name in dialect.DIVISIONS and not dtype.is_floating_point and not getattr(args[1], "known", args[1]):
            self.require(f"{operands[1]} != 0", "ZeroDivisionError")
            operands[1] = self.let(dtype, f"{operands[1]} == 0 ? 1 : {operands[1]}").text
        special = dialect.FOR_FLOATS if dtype.is_floating_point else dialect.FOR_BOOLS if dtype == torch.bool else {}
        text = special.get(name, _TABLES[name]).format(*operands, T=TYPES[dtype])
        return self.let(torch.bool if name in dialect.PREDICATES else dtype, text)

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> Value:
        dtype = compute_dtype(dtype)
        text = literal(value, dtype)
        is_bare = dtype in (torch.bool, torch.int32, torch.float32, torch.float64) and text[0] not in "-e"
        return Value(text if is_bare else f"{TYPES[dtype]}({text})", dtype, known=value)

    def where(self, condition: Value, input: Any, other: Any) -> Value:
        dtype = _common_dtype((input, other))
        return self.let(dtype, f"{condition} ? {self._typed(input, dtype)} : {self._typed(other, dtype)}")

    def to_dtype(
        self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype | None = None, use_compute_types: bool = True
    ) -> Value:
        wide = compute_dtype(dtype)
        if wide != dtype and not (use_compute_types and x.dtype.is_floating_point):
            return self.let(wide, f"float({cast(x, dtype)})")
        return x if x.dtype == wide else self.let(wide, cast(x, wide))

    def to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        bits = Value(f"sycl::bit_cast<{TYPES[dtype]}>({cast(x, src_dtype)})", dtype)
        return self.let(compute_dtype(dtype), cast(bits, compute_dtype(dtype)))
