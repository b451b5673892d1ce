"""What a launch of the window kernel computes, and how it is spread over threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import sympy

from inductor_ext.codegen.common.folds import Fold
from inductor_ext.codegen.common.windows import Window
from inductor_ext.codegen.common.windows.sliding import Sliding
from inductor_ext.codegen.triton.tile.build_cost import BuildCost
from inductor_ext.codegen.triton.window.runs import Run


@dataclass(frozen=True)
class WindowShape:
    size: Sequence[sympy.Expr]  # This is the size of the input.
    windows: Mapping[int, Window]  # The kernel folds these dimensions, and leaves the others as they are.
    fold: Fold
    order: Sequence[int]  # These are the dimensions, from the slowest in memory to the fastest.
    aligned: int  # This power of two divides the start and the length of every contiguous stretch of the input.
    read_bytes: Sequence[int]  # It holds the size of an element of each source.
    written_bytes: Sequence[int]
    producer: BuildCost  # Each element of the first source takes this many loads, and this many other operations.
    multiprocessors: int

    @cached_property
    def all_windows(self) -> list[Window]:
        return [self.windows.get(dim) or Sliding(size, size) for dim, size in enumerate(self.size)]

    @property
    def result_size(self) -> list[sympy.Expr]:
        return [window.bins for window in self.all_windows]

    @property
    def folded_dims(self) -> list[int]:
        """The dimensions in the order of their folding. The slowest is last, so that few of its inputs are held."""
        slowest_first = sorted(self.windows) if self.fold.goes_inside_out else self.order
        return [dim for dim in reversed(slowest_first) if dim in self.windows]


@dataclass(frozen=True)
class WindowPlan:
    patch: tuple[int, ...]  # A thread computes a run of this length along each dimension.
    lanes: int = 1  # It takes a vector of this length along the innermost dimension, if that has no windows.
    chunk: int = 1  # Otherwise it loads this many elements of that dimension at a time.
    store: int = 1  # It stores this many at a time.
    unroll: int = 0  # If it is not zero, each folded dimension has a loop, with this many taps in each iteration.
    warps: int = 4

    def runs_of(self, shape: WindowShape) -> list[Run]:
        pairs = enumerate(zip(shape.all_windows, self.patch))
        return [Run(window, length, self.unroll * (dim in shape.windows)) for dim, (window, length) in pairs]
