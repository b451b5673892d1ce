"""Writes the ops that compute on values. A half-precision value is a float from its load to its store."""

import abc
import functools
from typing import Any

import torch
from torch._inductor.ops_handler import DefaultHandler

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.clike.dialect import DIVISIONS, PREDICATES, ROUNDINGS, TO_INTEGER, Dialect, Value


def _common_dtype(operands: tuple[Any, ...]) -> torch.dtype:
    """Returns the type to compute in. Inductor promotes the operands of ATen's ops, but not those in a lowering."""
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in operands if isinstance(each, Value)})
    return torch.float32 if any(isinstance(each, float) for each in operands) and not dtype.is_floating_point else dtype


class PointwiseOps(DefaultHandler, abc.ABC):
    dialect: Dialect

    @abc.abstractmethod
    def let(self, dtype: torch.dtype, text: str) -> Value:
        """Returns a variable that holds the value of ``text``."""

    @abc.abstractmethod
    def require(self, condition: str, message: str) -> None:
        """Makes the launch raise unless ``condition`` holds."""

    def _typed(self, operand: Any, dtype: torch.dtype) -> Value:
        value = operand if isinstance(operand, Value) else self.constant(operand, dtype)
        return value if value.dtype == dtype else Value(self.dialect.cast(value, dtype), dtype, value.known)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        if name in TO_INTEGER:
            return self.to_dtype(self._default(TO_INTEGER[name], args[:1], {}), *args[1:], **kwargs)
        dtype = _common_dtype(args)
        if name in ROUNDINGS and not dtype.is_floating_point:
            return args[0]
        if name in self.dialect.float_ops and not dtype.is_floating_point:
            dtype = torch.float32
        operands = [self._typed(each, dtype) for each in args]
        if name in DIVISIONS and not dtype.is_floating_point and not operands[1].known:
            self.require(f"{operands[1]} != 0", "ZeroDivisionError")
            operands[1] = self.let(dtype, self.dialect.select(f"{operands[1]} == 0", 1, operands[1]))
        return self.let(torch.bool if name in PREDICATES else dtype, self.dialect.operation(name, dtype, operands))

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> Value:
        dtype = compute_dtype(dtype)
        return Value(self.dialect.constant(value, dtype), dtype, known=value)

    def where(self, condition: Value, input: Any, other: Any) -> Value:
        dtype = _common_dtype((input, other))
        choices = self._typed(input, dtype), self._typed(other, dtype)
        return self.let(dtype, self.dialect.select(self._typed(condition, torch.bool), *choices))

    def to_dtype(
        self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype | None = None, use_compute_types: bool = True
    ) -> Value:
        wide = compute_dtype(dtype)
        if wide != dtype and not (use_compute_types and x.dtype.is_floating_point):
            return self.let(wide, self.dialect.cast(self._typed(x, dtype), wide))
        return x if x.dtype == wide else self.let(wide, self.dialect.cast(x, wide))

    def to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        bits = Value(self.dialect.bitcast(self._typed(x, src_dtype), dtype), dtype)
        return self.let(compute_dtype(dtype), self.dialect.cast(bits, compute_dtype(dtype)))
