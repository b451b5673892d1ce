"""Who computes a 1-d convolution. The limits follow the timings in ``docs/performance.md``."""

import math

import torch

from inductor_ext._filter import Filter
from inductor_ext.codegen import target
from inductor_ext.codegen.arithmetic import HALF_DTYPES
from inductor_ext.codegen.triton.conv_plan import SHARING_CHANNELS

_MOST_DIRECT_TERMS = 64
_MOST_GEMM_TERMS = 256  # beyond, the library's faster loop makes up for its transposes
# With long filters in wide groups, as in wav2vec2's positional embedding, the library takes many times as long.
_LONG_FILTER = 128
_NARROW_GROUP = 32
_MATRIX_SIDE = 16
# oneDNN is ahead only with this many elements and channels. With more padding it takes ten times as long.
_LARGE_ON_CPU, _MANY_CHANNELS, _MOST_ONEDNN_PADDING = 1 << 17, 32, 4
# The types in which it is fast, and the number of outputs in a row from which ours is faster.
_LONG_ROW = {"AVX2": {torch.float32: 8}, "AVX512": {torch.float32: 12, torch.bfloat16: 32}}


def is_small(conv: Filter) -> bool:
    """Whether plain multiply-adds beat the library's backward. They are exact float32, whatever the TF32 settings."""
    if conv.group_inputs == 1 and conv.group_outputs < _MATRIX_SIDE:
        return True
    return conv.terms <= _MOST_DIRECT_TERMS and conv.group_inputs <= _MATRIX_SIDE


def suits_direct(conv: Filter, groups: int) -> bool:
    """Whether they beat its forward too. With many inputs, that takes a tile of outputs which share them."""
    shares_inputs = conv.group_outputs >= SHARING_CHANNELS and (
        groups == 1 or conv.group_outputs % SHARING_CHANNELS == 0
    )
    return is_small(conv) and (shares_inputs or conv.group_inputs == 1 or conv.terms <= _MATRIX_SIDE)


def suits_onednn(x: torch.Tensor, conv: Filter, length: torch.SymInt | int) -> bool:
    """Whether the CPU's library, whose vectors span channels, beats our C++, whose vectors run along a row."""
    if target.generator(x.device) != "cpp" or not torch.backends.mkldnn.is_available():
        return False
    size = list(map(target.traced_hint, x.shape))
    return (
        target.traced_hint(length) < _LONG_ROW.get(torch.backends.cpu.get_cpu_capability(), {}).get(x.dtype, 0)
        and conv.group_inputs == conv.group_outputs == 1
        and (conv.stride > 1 or x.dtype != torch.float32)
        and conv.left <= _MOST_ONEDNN_PADDING
        and target.traced_hint(x.stride(2)) == 1
        and size[1] >= _MANY_CHANNELS
        and math.prod(size) >= _LARGE_ON_CPU
    )


def why_not_gemm(conv: Filter, groups: int, dtype: torch.dtype, device: torch.device) -> str | None:
    if not target.uses_triton(device):
        return "only Triton has matrix instructions"
    if not target.has_matrix_units(device):
        return "Triton has no matrix instructions for this GPU"
    if dtype not in HALF_DTYPES:
        return f"in {dtype} the library follows the TF32 settings at each call"
    if min(conv.group_outputs, conv.terms - 1) < _MATRIX_SIDE:
        return "it is too narrow for matrix instructions"
    if groups > 1 and (conv.taps < _LONG_FILTER or conv.group_inputs <= _NARROW_GROUP):
        return "the library's grouped kernels are faster"
    if groups == 1 and conv.terms > _MOST_GEMM_TERMS:
        return f"the library is faster with more than {_MOST_GEMM_TERMS} products for each output"
    return None
