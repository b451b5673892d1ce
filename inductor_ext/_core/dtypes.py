"""The floating-point types that our kernels take, and the types in which they compute."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which a kernel holds a value of ``dtype`` between its load and its store."""
    return torch.float32 if dtype in HALF_DTYPES else dtype
