"""The operations of tile kernels whose time depends on the number of their instructions."""

import math
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernelOverrides

_LOG2_E = math.log2(math.e)


class ShorterOperations(TritonKernelOverrides):
    """Gives a float32 maximum or minimum one instruction, as torch 2.14 does. Torch 2.11 spends three on it."""

    @staticmethod
    def maximum(a: Any, b: Any) -> str:
        return _extreme("maximum", a, b)

    @staticmethod
    def minimum(a: Any, b: Any) -> str:
        return _extreme("minimum", a, b)


class ApproximateOperations(ShorterOperations):
    """Also gives ``exp`` and ``tanh`` under half the instructions, for values that come from half precision.

    Their relative errors stay below 1e-5, and an exponential that is subnormal in float32 becomes zero.
    """

    @staticmethod
    def exp(x: Any) -> str:
        return quick_exp(str(x)) if x.dtype == torch.float32 else TritonKernelOverrides.exp(x)

    @staticmethod
    def tanh(x: Any) -> str:
        if x.dtype != torch.float32:
            return TritonKernelOverrides.tanh(x)
        near_zero = f"{x} * (1.0 - {x} * {x} * {1 / 3!r})"  # The other formula would lose its digits there.
        elsewhere = f"1.0 - libdevice.fast_dividef(2.0, libdevice.exp2({x} * {2 * _LOG2_E!r}) + 1.0)"
        return f"tl.where(tl.abs({x}) < 0.0625, {near_zero}, {elsewhere})"


def quick_exp(x: str) -> str:
    """Works like ``tl.exp`` for float32, but saves the three instructions that subnormal results need."""
    return f"libdevice.exp2(({x}) * {_LOG2_E!r})"


def _extreme(name: str, a: Any, b: Any) -> str:
    if torch.float32 in (a.dtype, b.dtype):
        return f"tl.{name}({a}, {b}, tl.PropagateNan.ALL)"
    return getattr(TritonKernelOverrides, name)(a, b)
