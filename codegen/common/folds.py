"""The arithmetic of ops on separable windows, which the portable form and the tile kernel share.

To *fold* an axis is to combine the taps of each window along it. Folding one axis after the other gives the result for
the whole window, with work that grows with the window's side and not with its area.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Tap

# What a fold carries for one element. It is a value, followed in some folds by an int32 offset.
State = tuple[Any, ...]
_NO_TAP = Tap(None)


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


class Line(NamedTuple):
    """The windows of some neighbouring outputs along one dimension."""

    dim: int
    windows: Sequence[Sequence[Tap]]
    # Given a position and a function that computes the states along the dimension, it returns the state to fold.
    state_at: Callable[[Any, Callable[[Any], State]], State] = lambda position, compute: compute(position)


class Patch:
    """Folds the windows of a block of outputs, and computes each input and each partial result only once.

    A *place* has an entry for each dimension. It is the number of an output along the lines that have been folded, and
    the position of a tap along the others.
    """

    def __init__(self, fold: Fold, lines: Sequence[Line], load: Callable[[tuple[Any, ...]], State]) -> None:
        self._fold = fold
        self._lines = lines
        self._load = load
        self._known: dict[Hashable, State] = {}

    def result(self, place: tuple[Any, ...], start: State | None = None) -> State:
        """Returns the state of an output. In a loop over the last line's taps, ``start`` is its state so far."""
        if not self._lines:
            return self._load(place)
        return self._folded(len(self._lines) - 1, place, start)

    def _once(self, key: Hashable, compute: Callable[[], State]) -> State:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _folded(self, level: int, place: tuple[Any, ...], total: State | None = None) -> State:
        line = self._lines[level]
        taps, before, after = line.windows[place[line.dim]], place[: line.dim], place[line.dim + 1 :]

        def below(position: Any) -> State:
            moved = (*before, position, *after)
            compute = functools.partial(self._folded, level - 1) if level else self._load
            return self._once((level, moved), lambda: compute(moved))

        def at(position: Any) -> State:
            return line.state_at(position, below)

        if not total and self._fold.is_associative and shares_partial_results(line.windows):
            return self._from_partial_results((level, before, after), line, taps, at)
        for tap in taps:
            state = at(tap.position)
            if tap.inside is not None:
                state = tuple(ops.where(tap.inside, *pair) for pair in zip(state, self._fold.completed(())))
            total = self._fold.add(total, state, line.dim, tap)
        return total or self._fold.completed(())

    def _from_partial_results(
        self, key: Hashable, line: Line, taps: Sequence[Tap], at: Callable[[int], State]
    ) -> State:
        """Cuts the axis into blocks as long as a window. Each window is the end of one block and the start of the next.

        This is the method of van Herk, Gil and Werman. It takes three steps for each output however long the window is.
        Unlike a running sum it never subtracts, so a NaN or an infinity stays inside its own windows.
        """
        fold, length, origin = self._fold, max(map(len, line.windows)), line.windows[0][-1].position + 1

        def chain(positions: range) -> State:
            total = None
            for position in positions:
                if (link := (key, positions.start, positions.step, position)) not in self._known:
                    term = fold.add(None, at(position), line.dim, Tap(position, number=position))
                    earlier, later = (total, term) if positions.step > 0 or not total else (term, total)
                    self._known[link] = fold.add(earlier, later, line.dim, _NO_TAP)
                total = self._known[link]
            assert total is not None
            return total

        first, end = taps[0].position, taps[-1].position + 1
        border = min(first + (origin - first - 1) % length + 1, end)
        total = chain(range(border - 1, first - 1, -1))
        if border < end:
            total = fold.add(total, chain(range(border, end)), line.dim, _NO_TAP)
        return fold.add(None, total, line.dim, Tap(None, number=taps[0].number - first))


def shares_partial_results(windows: Sequence[Sequence[Tap]]) -> bool:
    """Whether there are several windows, each of which is an unweighted stretch of known positions."""
    is_plain = all(isinstance(tap.position, int) and tap.weight is None for taps in windows for tap in taps)
    is_dense = is_plain and all(taps and taps[-1].position - taps[0].position == len(taps) - 1 for taps in windows)
    return is_dense and len(windows) > 1
