"""Which inputs an output of a conv1d reads, along its length and among the channels."""

from dataclasses import dataclass

import sympy
from torch.utils._sympy.functions import FloorDiv


@dataclass(frozen=True)
class Filter:
    """The geometry of a conv1d. Output ``i`` reads the inputs ``i*stride + tap*dilation - left``, padded with zeros."""

    taps: int
    stride: int
    left: int
    dilation: int
    group_inputs: int  # This many input channels form a group.
    group_outputs: int

    @property
    def terms(self) -> int:
        return self.taps * self.group_inputs

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads one input channel, which no other output channel reads."""
        return self.group_inputs == self.group_outputs == 1

    def position(self, output: sympy.Expr | int, tap: sympy.Expr | int) -> sympy.Expr:
        return output * self.stride + tap * self.dilation - self.left

    def input_channel(self, channel: sympy.Expr, member: sympy.Expr | int, channels: sympy.Expr) -> sympy.Expr:
        """Returns input channel ``member`` of the group of output ``channel``, which is one of ``channels`` outputs."""
        group = 0 if channels == self.group_outputs else FloorDiv(channel, self.group_outputs)
        return sympy.sympify(group * self.group_inputs + member)
