"""Types and index arithmetic that every code generator shares."""

from collections.abc import Sequence

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

HALF_DTYPES = (torch.float16, torch.bfloat16)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


def unravel(flat: sympy.Expr, sizes: Sequence[sympy.Expr], order: Sequence[int]) -> list[sympy.Expr]:
    """The coordinates of ``flat`` when the dimensions are laid out in ``order``, slowest first."""
    coordinates = [sympy.S.Zero] * len(sizes)
    varying = [dim for dim in order if sizes[dim] != 1]
    stride = sympy.S.One
    for dim in reversed(varying):
        coordinates[dim] = FloorDiv(flat, stride) if dim == varying[0] else ModularIndexing(flat, stride, sizes[dim])
        stride *= sizes[dim]
    return coordinates
