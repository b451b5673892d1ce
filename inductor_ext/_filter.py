"""The geometry of a 1-d convolution."""

from dataclasses import dataclass

import sympy
from torch.utils._sympy.functions import FloorDiv


@dataclass(frozen=True)
class Filter:
    """Output ``i`` reads the inputs ``i*stride + tap*dilation - left``. Those outside the input are zero."""

    taps: int
    stride: int
    left: int
    dilation: int
    group_inputs: int  # channels
    group_outputs: int

    @property
    def terms(self) -> int:
        return self.taps * self.group_inputs

    def position(self, output: sympy.Expr | int, tap: sympy.Expr | int) -> sympy.Expr:
        return output * self.stride + tap * self.dilation - self.left

    def input_channel(self, channel: sympy.Expr, member: sympy.Expr | int, channels: sympy.Expr) -> sympy.Expr:
        """Input ``member`` of the group of output ``channel``, which is one of ``channels``."""
        group = 0 if channels == self.group_outputs else FloorDiv(channel, self.group_outputs)
        return sympy.sympify(group * self.group_inputs + member)
