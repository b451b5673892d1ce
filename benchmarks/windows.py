"""The fixed pools, the resizes and the depthwise filters that workloads run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class FixedPool:
    kind: str  # It is "avg" or "max".
    kernel: int
    stride: int
    padding: int = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        options = {} if self.count_include_pad else {"count_include_pad": False}
        pool = getattr(F, f"{self.kind}_pool{x.dim() - 2}d")
        return pool(x, self.kernel, self.stride, self.padding, ceil_mode=self.ceil_mode, **options)

    def __str__(self) -> str:
        flags = ["ceil"] * self.ceil_mode + ["uncounted"] * (not self.count_include_pad)
        return " ".join([f"k{self.kernel} s{self.stride} p{self.padding}", *flags])


@dataclass(frozen=True)
class Resize:
    mode: str
    size: tuple[int, ...] | None = None
    factor: float | None = None
    align_corners: bool | None = None
    antialias: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, self.factor, self.mode, self.align_corners, antialias=self.antialias)

    def reference(self, x: Tensor) -> Tensor:
        """Picks the pixels that eager picks. CUDA's own nearest gradient disagrees with its forward for some sizes."""
        if not self.mode.startswith("nearest"):
            return self(x)
        pixels = torch.arange(x[0, 0].numel(), dtype=torch.float32, device=x.device).view(1, 1, *x.shape[2:])
        return x.flatten(2)[:, :, self(pixels)[0, 0].long()]

    def __str__(self) -> str:
        target = "to " + "x".join(map(str, self.size)) if self.size else f"by {self.factor}"
        return " ".join([target, *["corners"] * bool(self.align_corners), *["antialias"] * self.antialias])


@dataclass(frozen=True)
class Depthwise:
    """A depthwise filter that is padded by half of its reach on each side."""

    taps: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = [taps // 2 * self.dilation for taps in self.taps]
        return getattr(F, f"conv{len(self.taps)}d")(x, weight, bias, self.stride, padding, self.dilation, x.shape[1])

    def __str__(self) -> str:
        options = {"s": self.stride, "d": self.dilation, "m": self.multiplier}
        return " ".join(["k" + "x".join(map(str, self.taps)), *(f"{name}{n}" for name, n in options.items() if n > 1)])


def result_shape(op: Any, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(op(torch.empty(shape, device="meta")).shape)
