"""What a launch of a depthwise kernel computes, and how it is spread over threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import sympy

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows.sliding import Covering, Sliding
from inductor_ext.codegen.triton.depthwise.stretch import Stretch, filter_of
from inductor_ext.codegen.triton.tile.build_cost import BuildCost


@dataclass(frozen=True)
class DepthwiseShape:
    batch: sympy.Expr
    channels: int  # These are the channels of the result, which for a weight gradient are the filters.
    windows: Sequence[Sliding | Covering]
    group_inputs: int  # Each result sums over this many channels. Only an input gradient has more than one.
    group_outputs: int  # This many results read the same channel.
    order: Sequence[int]  # These are the dimensions of the input and the result, from the slowest to the fastest.
    aligned: int  # This power of two divides the start and the length of every contiguous stretch of the input.
    itemsize: int
    producer: BuildCost  # Each element of the input takes this many loads, and this many other instructions.
    multiprocessors: int

    @property
    def channels_last(self) -> bool:
        return self.order[-1] == 1

    @cached_property
    def taps(self) -> int:
        return math.prod(filter_of(window).taps for window in self.windows)

    @cached_property
    def is_static(self) -> bool:
        return all(window.is_static for window in self.windows)

    @cached_property
    def example_batch(self) -> int:
        return max(hint(self.batch), 1)

    @cached_property
    def example_bytes(self) -> float:
        """How many bytes the kernel moves for the example sizes, if it reads each input once."""
        inputs = math.prod(hint(window.size) for window in self.windows) * self.group_inputs / self.group_outputs
        outputs = math.prod(hint(window.bins) for window in self.windows)
        return self.example_batch * self.channels * self.itemsize * (inputs * self.producer.accesses + outputs)

    @property
    def widest_vector(self) -> int:
        """How many elements one access can take. A fused neighbour may be float32, and must be able to do the same."""
        return VECTOR_BYTES // max(self.itemsize, 4)

    def output_chunk(self, inner: Stretch) -> int:
        """Returns how many outputs along the last axis one access takes."""
        if self.channels_last or inner.spacing > 1 or not inner.window.bins.is_number:
            return 1
        return math.gcd(inner.length, int(inner.window.bins), self.widest_vector)


@dataclass(frozen=True)
class DepthwisePlan:
    patch: tuple[int, ...]  # A thread takes this many outputs along each spatial axis.
    spacing: tuple[int, ...]  # They lie this far apart.
    # The taps of these axes are not all written out. A filter loops over them, and its weight gradient gives each of
    # them programs of its own.
    looped: tuple[int, ...] = ()
    lanes: int = 1  # With channels last, a thread takes this many channels.
    columns: int = 1  # This many neighbouring threads take the same patch of neighbouring channels.
    chunk: int = 1  # Without channels last, a thread loads this many elements of a row at a time.
    warps: int = 4
    transposes_weights: bool = False  # If it is true, the kernel reads a copy of the weights with their channels last.
    parts: int = 1  # This many programs share the sum of each weight's gradient.

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def stretches(self, shape: DepthwiseShape) -> list[Stretch]:
        axes = enumerate(zip(shape.windows, self.patch, self.spacing))
        return [Stretch(window, length, spacing, axis in self.looped) for axis, (window, length, spacing) in axes]
