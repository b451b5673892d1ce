"""Follows the dimension of the classes through views. Dimensions count from the end, so the last one is -1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

PERMUTE = aten.permute.default
TO_SIZES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)  # These take their result's sizes.
RESHAPES = (*TO_SIZES, aten.unsqueeze.default, aten.squeeze.dim)


def dim_before(view: Any, dim: int) -> int | None:
    """Returns the dimension of the operand of ``view`` that becomes ``dim``, or None if no single one does."""
    source, result = view.args[0].meta["val"].shape, view.meta["val"].shape
    if view.target is PERMUTE:
        return view.args[1][dim] % len(source) - len(source)
    return _same_dim(result, dim, source)


def dim_after(view: Any, dim: int) -> int | None:
    """Returns the dimension that ``view`` makes of its operand's ``dim``, or None if it splits or merges that."""
    return next((each for each in range(-view.meta["val"].dim(), 0) if dim_before(view, each) == dim), None)


def _same_dim(shape: Sequence[Any], dim: int, reshaped: Sequence[Any]) -> int | None:
    for each in range(-len(reshaped), 0):
        has_same_size = statically_known_true(reshaped[each] == shape[dim])
        if has_same_size and statically_known_true(math.prod(reshaped[each:]) == math.prod(shape[dim:])):
            return each
    return None
