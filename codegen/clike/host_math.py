"""The functions with which generated wrappers compute a kernel's scalars on the host. ``scalars`` says why they do."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch


def _rounding(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(function(x), x)


# These ops of Inductor's give the right result for integers too.
INTEGER_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "square": lambda x: x * x,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
}
OPS: dict[str, Callable[..., Any]] = {
    **INTEGER_OPS,
    **{name: getattr(math, name) for name in ("pow", "sqrt", "exp", "log", "log2", "sin", "cos", "tanh")},
    **{name: _rounding(getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    "round": _rounding(round),
    "truediv": operator.truediv,
    "reciprocal": lambda x: 1 / x,
}


def apply(name: str, *operands: float) -> Any:
    """Computes one of ``OPS``. Where Python would raise, it gives an infinity or a NaN, as a kernel does."""
    try:
        return OPS[name](*operands)
    except (ArithmeticError, ValueError):
        tensors = [torch.tensor(each, dtype=torch.float64, device="cpu") for each in operands]
        return getattr(torch, "div" if name == "truediv" else name)(*tensors).item()


def to_int64(x: float) -> int:
    """Truncates ``x``. A NaN or a value out of range gives the lowest integer, as it does in eager on x86."""
    return int(x) if abs(x) < 2**63 else -(2**63)


def reciprocal(divisor: int) -> int:
    """Returns a shift and a multiplier, as 32 bits each, with which a number below 2**31 is divided exactly.

    The method is that of Granlund and Montgomery, "Division by invariant integers using multiplication".
    """
    shift = 31 + (max(divisor, 1) - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // max(divisor, 1))


def float32_bits(x: float) -> int:
    return struct.unpack("i", ctypes.c_float(x))[0]


def float64_bits(x: float) -> int:
    return struct.unpack("q", ctypes.c_double(x))[0]
