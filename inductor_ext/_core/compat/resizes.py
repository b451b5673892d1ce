"""Gets at the resizes that torch decomposes in Python, above autograd, where no table of decompositions sees them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext

from inductor_ext._core.compat.patches import PatchSet

# Its state takes the input, the output's size, the mode, ``align_corners`` and the factors. It returns the result, or
# None to let stock's decomposition run.
TRACED_RESIZES: PatchSet[Callable[..., Tensor | None]] = PatchSet("traced resizes")
EAGER_RESIZES: PatchSet[None] = PatchSet("eager resizes")

_DECOMPOSITIONS = "torch._decomp.decompositions"
_UNTIL = "torch decomposes resizes below autograd"

Factors = Sequence[float | None]


@TRACED_RESIZES.wraps(f"{_DECOMPOSITIONS}._upsample_nearest", until=_UNTIL)
def traced_nearest(stock: Callable[..., Tensor], x: Tensor, size: Any, factors: Factors, exact: bool = False) -> Tensor:
    """Avoids a gradient that is added up with atomics, and sources that differ from eager's."""
    ours = TRACED_RESIZES.state(x, size, "nearest-exact" if exact else "nearest", False, factors)
    return stock(x, size, factors, exact=exact) if ours is None else ours


@TRACED_RESIZES.wraps(f"{_DECOMPOSITIONS}._upsample_linear", until=_UNTIL)
def traced_linear(stock: Callable[..., Tensor], x: Tensor, size: Any, align_corners: bool, factors: Factors) -> Tensor:
    """Avoids a gradient that arrives as one scatter for each corner of the window."""
    ours = TRACED_RESIZES.state(x, size, "linear", align_corners, factors)
    return stock(x, size, align_corners, factors) if ours is None else ours


@TRACED_RESIZES.wraps(f"{_DECOMPOSITIONS}.upsample_bicubic2d_default", until=_UNTIL)
def traced_cubic(stock: Callable[..., Tensor], x: Tensor, size: Any, align_corners: bool, *factors: Any) -> Tensor:
    """Avoids a gradient that arrives as sixteen scatters."""
    ours = TRACED_RESIZES.state(x, size, "cubic", align_corners, factors or [None, None])
    return stock(x, size, align_corners, *factors) if ours is None else ours


@EAGER_RESIZES.wraps(f"{_DECOMPOSITIONS}._upsample_linear_vec", until="F.interpolate always calls ATen's op")
def eager_linear(stock: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """In deterministic mode, ``F.interpolate`` calls this slow decomposition and never reaches our gradient."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_floating_point() and x.dim() in (4, 5)
    if not is_plain or TracingContext.try_get():
        return stock(x, *args)
    return (torch._C._nn.upsample_bilinear2d if x.dim() == 4 else torch._C._nn.upsample_trilinear3d)(x, *args)
