"""The operations of tile kernels whose time depends on the number of their instructions."""

import math
from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.utils import triton_type

from inductor_ext.codegen.common.target import TritonTarget

_LOG2_E = math.log2(math.e)
_MULTIPLY_ADDS = """
@triton.jit
def multiply_add(a, b, c):
    return {plain}

@triton.jit
def multiply_add_where(a, b, c, mask):
    return {masked}
"""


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


def multiply_add_source(target: TritonTarget, dtype: torch.dtype) -> str:
    """Returns the Triton functions ``multiply_add`` and ``multiply_add_where``.

    On NVIDIA's GPUs they hide their instruction from LLVM. It would gather the sums of a loop into long vectors, and in
    Triton 3.6 that can abort the process. They can go once Triton tells LLVM's vectoriser which GPU it builds for.
    """
    kind, register = ("f64", "d") if dtype == torch.float64 else ("f32", "f")

    def assembly(code: str, further_operand: str = "") -> str:
        registers = f"={','.join(register * 4)}{',r' * bool(further_operand)}"
        operands = f"[a, b, c, {further_operand}], {triton_type(dtype)}, True, 1"
        return f'tl.inline_asm_elementwise("{code}", "{registers}", {operands})'

    plain, masked = "tl.fma(a, b, c)", "tl.where(mask, tl.fma(a, b, c), c)"
    if target.has_ptx:
        plain = assembly(f"fma.rn.{kind} $0, $1, $2, $3;")
        steps = f".reg .pred p; setp.ne.b32 p, $4, 0; mov.{kind} $0, $3; @p fma.rn.{kind} $0, $1, $2, $0;"
        masked = assembly(f"{{ {steps} }}", "mask.to(tl.int32)")
    return _MULTIPLY_ADDS.format(plain=plain, masked=masked)
