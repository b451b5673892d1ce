"""Which 1-d convolutions we compute, and which the vendor's library does. ``docs/performance.md`` has the timings."""

import torch

from inductor_ext._filter import Filter
from inductor_ext.codegen import target

_MOST_DIRECT_TERMS = 64


def _has_matrix_units(dtype: torch.dtype, device: torch.device) -> bool:
    return target.uses_triton(device) and dtype in (torch.float16, torch.bfloat16)


def is_direct(conv: Filter, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether plain multiply-adds suit it. They are exact float32, whatever the TF32 settings."""
    if _has_matrix_units(dtype, device) and conv.group_outputs >= 16 and conv.terms > 16:
        return False
    return conv.terms <= _MOST_DIRECT_TERMS or conv.group_inputs == 1


def why_vendor(conv: Filter, dtype: torch.dtype, device: torch.device) -> str | None:
    if is_direct(conv, dtype, device):
        return None
    if not target.uses_triton(device):
        return "it is dense, and only Triton has matrix instructions"
    if not _has_matrix_units(dtype, device):
        return f"it is dense in {dtype}, for which the library follows the TF32 settings at each call"
    return None
