"""Chooses how a matrix product runs on matrix units, so that it is at least as accurate as eager's."""

from collections.abc import Sequence

import torch

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.attention import Precision


def precision_of(
    computed_in: torch.dtype, stored: Sequence[torch.dtype], result: torch.dtype | None = None, is_bounded: bool = False
) -> Precision:
    """``stored`` holds the types in which the one or two matrices lie in memory, before any cast to float32.

    ``result`` is the type in which the product is stored, if it is. ``is_bounded`` says that the operand in registers
    holds probabilities, for which float16 has enough range.
    """
    if computed_in in HALF_DTYPES:
        return Precision(computed_in, 1)
    if len(stored) == 2 and stored[0] == stored[1] and stored[0] in HALF_DTYPES:
        return Precision(stored[0], 1)  # Matrix units multiply these exactly, and add in float32.
    if result in HALF_DTYPES and is_bounded and list(stored) == [torch.float16]:
        return Precision(torch.float16, 2)
    # Three bfloat16 pieces hold all 24 bits of a float32. Two hold more bits than TF32 or a half-precision result does.
    may_round = result in HALF_DTYPES or allows_tf32()
    return Precision(torch.bfloat16, 2 if may_round else 3)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
