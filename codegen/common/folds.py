"""The arithmetic of ops on separable windows, which the portable form and the tile kernel share.

To *fold* an axis is to combine the taps of each window along it. Folding one axis after the other gives the result for
the whole window, with work that grows with the window's side and not with its area.
"""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Tap

# What a fold carries for one element. It is a value, followed in some folds by an int32 offset.
State = tuple[Any, ...]


@dataclass(frozen=True)
class OffsetFormat:
    """An *offset* says which tap of a window won a max pool. It has a field of bits for each dimension."""

    taps: Mapping[int, int]  # It holds the side of the window along each dimension. The last gets the lowest bits.

    def bits(self, dim: int) -> int:
        return (self.taps[dim] - 1).bit_length()

    def shift(self, dim: int) -> int:
        return sum(self.bits(other) for other in self.taps if other > dim)

    @property
    def total_bits(self) -> int:
        return sum(map(self.bits, self.taps))

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.total_bits <= 8 else torch.int16 if self.total_bits < 16 else torch.int32

    def placed(self, dim: int, number: sympy.Expr | int) -> Any:
        """Returns the offset that has ``number`` in the field of ``dim``, and zero in the others."""
        value = sympy.sympify(number) * (1 << self.shift(dim))
        return ops.constant(int(value), torch.int32) if value.is_number else ops.index_expr(value, torch.int32)


@dataclass(frozen=True)
class Fold(abc.ABC):
    dtype: torch.dtype  # This is the type of the op's operand.
    # A tile kernel has a faster maximum than Inductor's, and puts it here.
    maximum: Callable[[Any, Any], Any] = field(default=lambda a, b: ops.maximum(a, b), kw_only=True)

    identity = (0.0,)  # This is the state of a tap that does not count.
    reductions = ("sum",)  # These reductions combine the parts of the terms, each on its own.
    is_associative = True  # If it is true, neighbouring windows can share their partial results.
    goes_inside_out = False  # If it is true, the last dimension must be folded first.
    cost = 1  # One ``add`` takes about this many instructions.

    @abc.abstractmethod
    def add(self, total: State | None, state: State, dim: int, tap: Tap) -> State:
        """Adds the ``state`` at a tap along ``dim`` to the ``total`` of the taps before it."""

    @property
    def computed_dtypes(self) -> list[torch.dtype]:
        return [compute_dtype(self.dtype), torch.int32][: len(self.identity)]

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        """The types in which a state goes from one kernel to the next without loss."""
        return self.computed_dtypes

    def completed(self, loaded: Sequence[Any]) -> State:
        """Returns the state for the values that were loaded. Before the first axis, a maximum has no offset yet."""
        missing = list(zip(self.identity, self.computed_dtypes))[len(loaded) :]
        return (*loaded, *itertools.starmap(ops.constant, missing))


class Sum(Fold):
    def add(self, total: State | None, state: State, dim: int, tap: Tap) -> State:
        (term,) = state
        if tap.weight is not None:
            is_known = isinstance(tap.weight, float)
            term = term * (ops.constant(tap.weight, compute_dtype(self.dtype)) if is_known else tap.weight)
        return (total[0] + term if total else term,)


class Maximum(Fold):
    identity = (float("-inf"),)
    reductions = ("max",)
    cost = 2

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        return [self.dtype]

    def add(self, total: State | None, state: State, dim: int, tap: Tap) -> State:
        return (self.maximum(total[0], state[0]),) if total else state


@dataclass(frozen=True)
class MaximumWithOffset(Fold):
    """Finds the tap that eager picks: the last NaN, or else the first of the largest, in row-major order."""

    offsets: OffsetFormat

    identity = (float("-inf"), 0)  # type: ignore[assignment]
    reductions = ()  # type: ignore[assignment]
    goes_inside_out = True
    cost = 7

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        return [self.dtype, self.offsets.dtype]

    def add(self, total: State | None, state: State, dim: int, tap: Tap) -> State:
        value, offset = state[0], state[1] + self.offsets.placed(dim, tap.number) if tap.number else state[1]
        if not total:
            return value, offset
        wins = ops.logical_or(ops.gt(value, total[0]), ops.ne(value, value))
        return ops.where(wins, value, total[0]), ops.where(wins, offset, total[1])


@dataclass(frozen=True)
class SumOfWinners(Fold):
    """The gradient of a max pool. Along each axis, an element takes the gradients of the windows that it won there.

    Two windows that differ along one axis, and whose winners agree along it, have the same winner. So the gradients
    that are summed have one offset along the axes that are left, and that offset travels on with their sum.
    """

    offsets: OffsetFormat

    identity = (0.0, 0)  # type: ignore[assignment]
    reductions = ("sum", "max")  # type: ignore[assignment]
    is_associative = False
    cost = 5

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        return [compute_dtype(self.dtype), self.offsets.dtype]

    def add(self, total: State | None, state: State, dim: int, tap: Tap) -> State:
        gradient, offset = state
        whole_field = self.offsets.placed(dim, (1 << self.offsets.bits(dim)) - 1)
        won = ops.eq(ops.bitwise_and(offset, whole_field), self.offsets.placed(dim, tap.number))
        added = (total[0] + gradient, ops.bitwise_or(total[1], offset)) if total else state
        return tuple(ops.where(won, new, old) for new, old in zip(added, total or self.completed(())))
