"""The modes of a resize, and ATen's ops for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

_NAMES = {
    "nearest": {rank: f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    "nearest-exact": {rank: f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    "linear": {1: "upsample_linear1d", 2: "upsample_bilinear2d", 3: "upsample_trilinear3d"},
    "cubic": {2: "upsample_bicubic2d"},
    "antialiased linear": {2: "_upsample_bilinear2d_aa"},
    "antialiased cubic": {2: "_upsample_bicubic2d_aa"},
}
# The keys are a mode and the number of resized dimensions.
FORWARD: dict[tuple[str, int], OpOverload] = {
    (mode, rank): getattr(torch.ops.aten, name).default for mode, each in _NAMES.items() for rank, name in each.items()
}
BACKWARD: dict[tuple[str, int], OpOverload] = {
    key: getattr(torch.ops.aten, f"{_NAMES[key[0]][key[1]]}_backward").default for key in FORWARD
}


class Method(NamedTuple):
    """These are the trailing arguments of our ops."""

    mode: str
    align_corners: bool
    factors: Sequence[float]  # It holds the user's scale factor for each resized dimension, or 0 if there is none.

    @classmethod
    def of(cls, mode: str, align_corners: bool, factors: Sequence[float | None]) -> "Method":
        return cls(mode, align_corners, tuple(max(float(each or 0), 0.0) for each in factors))

    @classmethod
    def from_aten(cls, mode: str, rank: int, args: Sequence[Any]) -> "Method":
        """Reads the arguments that follow the sizes in ATen's op."""
        align_corners, *factors = [False, *args] if mode.startswith("nearest") else args
        return cls.of(mode, align_corners, [*factors, *[None] * rank][:rank])

    def for_aten(self) -> list[Any]:
        return [*[self.align_corners] * (not self.is_nearest), *(each or None for each in self.factors)]

    @property
    def rank(self) -> int:
        return len(self.factors)

    @property
    def is_nearest(self) -> bool:
        return self.mode.startswith("nearest")

    @property
    def is_antialiased(self) -> bool:
        return self.mode.startswith("antialiased")
