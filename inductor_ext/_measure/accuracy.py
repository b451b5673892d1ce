"""Measures how far tensors are from a reference."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_FINEST_STEP = 1e-5  # Long float32 sums are not exact to the last bit, in eager either.


def in_float64(tree: Any) -> Any:
    """Returns ``tree`` with each floating-point tensor widened, so that eager gives a reference from it."""
    return tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


class Difference:
    """Compares a tensor with a reference of the same shape. NaNs and infinities must match, and count in no norm."""

    def __init__(self, got: Tensor, want: Tensor) -> None:
        self.is_discrete = not (got.is_floating_point() or got.is_complex())
        self._dtype = got.dtype
        got, want = (each.to_dense() for each in (got, want))
        if self.is_discrete:
            self._got, self._want, self.has_same_specials = got, want, True
            return
        got, want = ((torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double() for x in (got, want))
        special = ~(got.isfinite() & want.isfinite())
        self.has_same_specials = torch.allclose(got[special], want[special], equal_nan=True)
        self._got, self._want = got.masked_fill(special, 0), want.masked_fill(special, 0)

    @property
    def unequal_share(self) -> float:
        return (self._got != self._want).sum().item() / max(self._want.numel(), 1)

    @property
    def norms(self) -> tuple[float, float]:
        """The norm of the difference, and that of the reference."""
        return (self._got - self._want).norm().item(), self._want.norm().item()

    @property
    def is_rounding(self) -> bool:
        """Whether integers are equal, and each float is off by no more than one rounding of itself or of the mean."""
        if self.is_discrete:
            return self.unequal_share == 0
        limits = torch.finfo(self._dtype)
        step = max(limits.eps, _FINEST_STEP)
        floor = step * max(self._want.abs().mean().item(), limits.smallest_normal)
        return self.has_same_specials and torch.allclose(self._got, self._want, rtol=step, atol=floor)


def differences_in_parts(got: Tensor, want: Tensor, elements: int) -> Iterator[Difference]:
    """Compares ``elements`` at a time, because a large model's tensors would not fit in memory in float64."""
    return map(Difference, *(each.to_dense().flatten().split(elements) for each in (got, want)))


def relative_error(difference: Difference) -> float:
    """Returns the norm of the difference over that of the reference, or infinity if a NaN is out of place."""
    return ratio_of_norms([difference.norms]) if difference.has_same_specials else math.inf


def ratio_of_norms(norms: Sequence[tuple[float, float]]) -> float:
    """Returns the relative error of a whole, from the ``Difference.norms`` of its parts."""
    return math.hypot(*(error for error, _ in norms)) / (math.hypot(*(size for _, size in norms)) or 1)
