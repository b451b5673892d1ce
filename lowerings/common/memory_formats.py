"""Eager's memory formats, for the example tensors that tracing sees and for real ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format


def has_channels_last(x: Tensor, rank: int) -> bool:
    """Whether eager counts ``x``, which has ``rank`` dimensions after its channels, as channels-last."""
    return rank > 1 and x.dim() == rank + 2 and suggest_memory_format(x) != torch.contiguous_format


def memory_format(channels_last: bool, rank: int) -> torch.memory_format:
    return {2: torch.channels_last, 3: torch.channels_last_3d}[rank] if channels_last else torch.contiguous_format


def empty_with_plane(
    like: Tensor, plane: Sequence[Any], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns a tensor like ``like`` whose last dimensions have the sizes in ``plane``."""
    layout = memory_format(channels_last, len(plane))
    size = [*like.shape[: -len(plane)], *plane]
    return torch.empty(size, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
