"""Folds the windows of a block of neighbouring outputs, in straight-line code that shares all that it can."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.folds import Fold, State
from inductor_ext.codegen.common.windows import Tap

_NO_TAP = Tap(None)  # Adding a state at this tap neither weighs it nor moves its offset.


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
