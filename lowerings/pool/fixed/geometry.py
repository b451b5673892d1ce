"""The windows of a fixed pool, and the offsets with which a max pool names the winner of each window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._meta_registrations import pooling_output_shape

from inductor_ext.codegen.common.folds import OffsetFormat
from inductor_ext.codegen.common.windows.sliding import Sliding


class Geometry(NamedTuple):
    """These are the leading arguments of our ops. Each list has an entry for each pooled dimension."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool

    @classmethod
    def of(cls, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> "Geometry":
        """Reads ATen's arguments, in which one number stands for all dimensions, and no stride for the kernel."""

        def spelled_out(values: Any) -> tuple[int, ...]:
            values = values if isinstance(values, Sequence) else [values]
            return tuple(map(int, values)) * (rank if len(values) == 1 else 1)

        kernel, stride, padding, dilation = map(spelled_out, (kernel, stride or kernel, padding, dilation))
        return cls(kernel, stride, padding, dilation, ceil_mode)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def is_valid(self) -> bool:
        *positive, padding = self.kernel, self.stride, self.dilation, self.padding
        has_one_rank = all(len(each) == self.rank for each in (*positive, padding))
        return (
            has_one_rank and min(map(min, positive)) > 0 and all(0 <= 2 * a <= b for a, b in zip(padding, self.kernel))
        )

    def pooled(self, plane: Sequence[int]) -> list[int]:
        """Returns the sizes of the output along the pooled dimensions."""
        axes = zip(plane, self.kernel, self.padding, self.stride, self.dilation)
        return [pooling_output_shape(*each, self.ceil_mode) for each in axes]

    def windows(self, size: Sequence[sympy.Expr], pooled_size: Sequence[sympy.Expr]) -> dict[int, Sliding]:
        """Returns the windows along each pooled dimension, given the whole sizes of the input and the output."""
        by_dim = enumerate(zip(self.kernel, self.stride, self.padding, self.dilation), len(size) - self.rank)
        return {dim: Sliding(sympy.sympify(size[dim]), sympy.sympify(pooled_size[dim]), *each) for dim, each in by_dim}

    def offsets(self, tensor_rank: int) -> OffsetFormat:
        return OffsetFormat(dict(enumerate(self.kernel, tensor_rank - self.rank)))

    def _starts(self, like: Tensor, axis: int) -> Tensor:
        outputs = torch.arange(like.shape[axis], device=like.device).view(-1, *[1] * (-1 - axis))
        return outputs * self.stride[axis] - self.padding[axis]

    def offsets_of(self, indices: Tensor, plane: Sequence[int]) -> Tensor:
        """Converts eager's indices to offsets, with ATen."""
        offsets, form = torch.zeros_like(indices), self.offsets(self.rank)
        for axis in range(-1, -self.rank - 1, -1):
            number = (indices % plane[axis] - self._starts(indices, axis)) // self.dilation[axis]
            offsets += number << form.shift(axis + self.rank)
            indices = indices // plane[axis]
        return offsets.to(form.dtype)

    def indices_of(self, offsets: Tensor, plane: Sequence[int]) -> Tensor:
        """Converts offsets to eager's indices, with ATen."""
        indices, form = torch.zeros_like(offsets, dtype=torch.int64), self.offsets(self.rank)
        for dim, axis in enumerate(range(-self.rank, 0)):
            number = offsets.long() >> form.shift(dim) & (1 << form.bits(dim)) - 1
            indices.mul_(plane[axis]).add_(number * self.dilation[axis] + self._starts(offsets, axis))
        return indices
