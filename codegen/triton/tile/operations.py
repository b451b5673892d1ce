"""The operations that a tile kernel writes differently from stock's kernels."""

from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.utils import triton_type

from inductor_ext.codegen.common.target import TritonTarget


class TileOperations(TritonKernelOverrides):
    """Gives a float32 maximum or minimum one instruction, as torch 2.14 does. Torch 2.11 spends three on it."""

    @staticmethod
    def maximum(a: Any, b: Any) -> str:
        return _extreme("maximum", a, b)

    @staticmethod
    def minimum(a: Any, b: Any) -> str:
        return _extreme("minimum", a, b)


def _extreme(name: str, a: Any, b: Any) -> str:
    if torch.float32 in (a.dtype, b.dtype):
        return f"tl.{name}({a}, {b}, tl.PropagateNan.ALL)"
    return getattr(TritonKernelOverrides, name)(a, b)


def multiply_add_source(target: TritonTarget, dtype: torch.dtype) -> str:
    """Returns the Triton function ``multiply_add``, which on NVIDIA's GPUs hides its instruction from LLVM.

    LLVM would gather the sums of a loop into long vectors, and in Triton 3.6 that can abort the process. This function
    can go once Triton stops running LLVM's SLP vectoriser without a description of the GPU.
    """
    kind, register = ("f64", "d") if dtype == torch.float64 else ("f32", "f")
    operands = f'"={",".join(register * 4)}", [a, b, c], {triton_type(dtype)}, True, 1'
    hidden = f'tl.inline_asm_elementwise("fma.rn.{kind} $0, $1, $2, $3;", {operands})'
    return f"@triton.jit\ndef multiply_add(a, b, c):\n    return {hidden if target.has_ptx else 'tl.fma(a, b, c)'}\n"
