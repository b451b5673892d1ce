"""Who computes a 1-d convolution. The limits follow the timings in ``docs/performance.md``."""

import torch

from inductor_ext._filter import Filter
from inductor_ext.codegen import target

_MOST_DIRECT_TERMS = 64
_MOST_GEMM_TERMS = 256  # beyond, the library's faster loop makes up for its transposes
_LONG_FILTER = 128  # taps, at which the library's grouped kernels take many times as long as ours
_MATRIX_SIDE = 16


def suits_direct(conv: Filter) -> bool:
    """Whether plain multiply-adds beat the library. They are exact float32, whatever the TF32 settings."""
    return conv.terms <= _MOST_DIRECT_TERMS or (conv.group_inputs == 1 and conv.group_outputs < _MATRIX_SIDE)


def why_not_gemm(conv: Filter, groups: int, dtype: torch.dtype, device: torch.device) -> str | None:
    if not target.uses_triton(device):
        return "only Triton has matrix instructions"
    if dtype not in (torch.float16, torch.bfloat16):
        return f"in {dtype} the library follows the TF32 settings at each call"
    if min(conv.group_outputs, conv.terms - 1) < _MATRIX_SIDE:
        return "it is too narrow for matrix instructions"
    if groups > 1 and conv.taps < _LONG_FILTER:
        return "the library's grouped kernels are faster"
    if groups == 1 and conv.terms > _MOST_GEMM_TERMS:
        return f"the library is faster with more than {_MOST_GEMM_TERMS} products for each output"
    return None
