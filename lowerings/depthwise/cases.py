"""The operands of a depthwise filter, with the facts about them that its routes ask for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false

from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.codegen.common.windows.sliding import Covering, Sliding
from inductor_ext.lowerings.common.convolutions import TracedCall, sizes_fit


@dataclass(frozen=True)
class TracedFilter(TracedCall):
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @property
    def taps(self) -> list[int]:
        return list(map(guard_int, self.weight.shape[2:]))

    @property
    def multiplier(self) -> int:
        return guard_int(self.weight.shape[0]) // self.groups

    @property
    def plane(self) -> list[Any]:
        """The spatial sizes of the result."""
        axes = zip(self.x.shape[2:], self.taps, self.stride, self.padding, self.dilation)
        return [(size + 2 * padding - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, padding, gap in axes]

    @property
    def is_valid(self) -> bool:
        if min(self.groups, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            return False
        has_outputs = not any(guard_or_false(size <= 0) for size in self.plane)
        return has_outputs and sizes_fit(self.x, self.weight, self.bias, self.groups)


@dataclass(frozen=True)
class _Lowered:
    x: ir.TensorBox  # The windows read this operand.
    windows: Sequence[Any]
    channels: int  # These are the channels that the windows write.
    is_traced_channels_last: bool

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def size(self) -> list[sympy.Expr]:
        return [self.x.get_size()[0], sympy.Integer(self.channels), *(window.bins for window in self.windows)]

    @property
    def input_channels(self) -> int:
        return V.graph.sizevars.guard_int(self.x.get_size()[1])

    @property
    def group_inputs(self) -> int:
        return max(self.input_channels // self.channels, 1)

    @property
    def group_outputs(self) -> int:
        return max(self.channels // self.input_channels, 1)


@dataclass(frozen=True)
class Filtered(_Lowered):
    """A forward, or an input gradient. The latter filters the result's gradient with transposed windows."""

    windows: Sequence[Sliding | Covering]
    weight: ir.TensorBox
    bias: ir.TensorBox | None = None

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.windows[0], Covering)

    @property
    def phases(self) -> int:
        """After how many outputs the pattern of taps repeats. Only the gradient of a strided filter has over one."""
        return math.prod(window.period.outputs for window in self.windows)


@dataclass(frozen=True)
class WeightGradientCase(_Lowered):
    windows: Sequence[Sliding]
    grad: ir.TensorBox

    @property
    def weight_size(self) -> list[sympy.Expr]:
        return list(map(sympy.Integer, (self.channels, 1, *(window.taps for window in self.windows))))
