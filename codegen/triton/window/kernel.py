"""The kernel that folds separable windows: fixed pools, resizes and their gradients.

Each thread computes a patch of outputs, which is a run along every dimension. It loads the inputs of the patch once,
and folds them in its registers, one dimension after the other. A tile has a row for each thread. If the innermost
dimension has no windows, as with channels last, the columns of a tile are a vector along it. Otherwise a thread loads
chunks of that dimension and takes them apart, and joins its results again to store them.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.common.folds import Fold, State
from inductor_ext.codegen.common.patch import Line, Patch
from inductor_ext.codegen.common.target import WARP
from inductor_ext.codegen.common.windows import Tap
from inductor_ext.codegen.triton.tile.columns import packed, unpacked
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of
from inductor_ext.codegen.triton.tile.loads import Padding
from inductor_ext.codegen.triton.window.runs import Run
from inductor_ext.codegen.triton.window.shape import WindowPlan, WindowShape

Place = tuple[Any, ...]
# Given the state of an output and its index, it returns the values to store.
Finish = Callable[[State, Sequence[sympy.Expr]], Sequence[Any]]


class _Input(NamedTuple):
    """Where a load reads along one dimension."""

    index: sympy.Expr
    inside: str | None = None


class _Cursor:
    """A thread's place along one dimension."""

    def __init__(self, k: TileKernel, dim: int, run: Run, item: sympy.Expr, lanes: int, chunk: int) -> None:
        self._k, self.dim, self.run, self.chunk = k, dim, run, chunk
        self._found: dict[sympy.Expr, str | None] = {}  # It holds the mask of each tap of an irregular run.
        if lanes > 1:
            item = k.index("column", f"{k.text(item * lanes)} + {k.arange(lanes, 1, 2)}")
        # A mask applies to the loads whose addresses hold its variable, so even a constant gets a variable.
        self._item = k.index("item", item if item != 0 else "thread * 0")
        self.first = self._item * run.length
        if run.is_regular:
            self._origin = self._variable = k.index("origin", self._item * run.advance)
            if chunk > 1:
                self._variable = k.index("column", f"{self._origin} + {k.arange(chunk, 1, 2)}")
        else:
            self._variable = self._item

    def masks(self, inside: str | None) -> dict[sympy.Symbol, str | None]:
        return {self._variable: inside}

    def input(self, position: Any) -> _Input:
        """Returns where to load the tap at ``position``, or the chunk that starts there."""
        if not self.run.is_regular:
            return _Input(position, self._found[position])
        return _Input(self._variable + position, self._inside(position))

    def _inside(self, position: int) -> str | None:
        # A load stays a vector load only if one test covers its whole chunk.
        k, start = self._k, position // self.chunk * self.chunk
        tests = [f"({self._origin} >= {-start})"] * (start < 0)
        tests += [f"({self._origin} < {k.text(self.run.window.size - start)})"] * self.run.may_pass_end(start)
        return k.condition("inside", " & ".join(tests)) if tests else None

    def line(self, first_step: sympy.Expr) -> Line:
        run, window = self.run, self.run.window
        if not run.is_regular:
            steps = range(run.unroll or int(window.widest))
            return Line(self.dim, [[self._found_tap(first_step + step) for step in steps]])
        first = sympy.S.Zero if run.items == 1 else self.first
        windows = [window.corrected_at_edges(first + output, window.regular_taps(output)) for output in run.outputs]
        line = Line(self.dim, list(map(run.existing, windows)))
        return line._replace(state_at=self._with_repeated_edge) if window.repeats_edge else line

    def _found_tap(self, step: sympy.Expr) -> Tap:
        """Returns a tap of an irregular run. Its load takes over its mask, and gives the identity where that is off."""
        k, widest = self._k, self.run.window.widest
        tap = self.run.window.tap(self._item, step)
        inside = None if tap.inside is None else k.let("inside", str(tap.inside))
        counts = k.below("counts", step, widest, self.run.unroll) if self.run.unroll else None
        self._found[tap.position] = all_of(inside, counts)
        return tap._replace(inside=None)

    def _with_repeated_edge(self, position: int, compute: Callable[[int], State]) -> State:
        if position == 0 or not (inside := self._inside(position)):
            return compute(position)
        neighbour = self._with_repeated_edge(position + (1 if position < 0 else -1), compute)
        return tuple(
            ops.where(self._k.register(inside, torch.bool), *pair) for pair in zip(compute(position), neighbour)
        )


class WindowFold(TileProgram):
    def __init__(
        self,
        name: str,
        inputs: Sequence[ir.Pointwise],
        shape: WindowShape,
        plan: WindowPlan,
        finish: Finish,
        tables: Sequence[ir.Pointwise],
    ) -> None:
        """The ``inputs`` give the state of each element, and ``finish`` may read the ``tables``."""
        self.name = name
        self.sources = [*inputs, *tables]
        self._inputs = inputs
        self.plan = plan
        self.warps = plan.warps
        self.may_tune_warps = False  # A tile has one row for each thread.
        self._shape = shape
        self._finish = finish
        self._runs = plan.runs_of(shape)
        self._rows = plan.warps * WARP
        self._inner = shape.order[-1]
        self._items = [run.items / (plan.lanes if dim == self._inner else 1) for dim, run in enumerate(self._runs)]
        self.stores = len(list(self._stored_places()))

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self._items), self._rows)

    def large_indices(self) -> Sequence[sympy.Expr]:
        """Masked taps may lie a whole patch beyond each end of an axis."""
        reaches = [run.window.size + run.window.widest + run.length for run in self._runs if run.window.bins != 1]
        return [*super().large_indices(), *reaches, *(each.largest_product for each in self._shape.windows.values())]

    def write(self, k: TileKernel) -> None:
        plan, threads = self.plan, sympy_product(self._items)
        thread = k.index("thread", f"program * {self._rows} + {k.arange(self._rows, 0, 2)}")
        if live := k.below("live", thread, threads, self._rows):
            # Idle threads repeat the loads of the last one, so that only their stores need a mask.
            thread = k.index("thread", f"tl.minimum({thread}, {k.text(threads - 1)})")
        cursors = [
            _Cursor(k, dim, run, item, *((plan.lanes, plan.chunk) if dim == self._inner else (1, 1)))
            for dim, (run, item) in enumerate(zip(self._runs, unravel(thread, self._items, self._shape.order)))
        ]
        fold = replace(self._shape.fold, maximum=functools.partial(self._maximum, k))
        states = (self._folded_in_loops if plan.unroll else self._folded)(k, fold, cursors)
        k.mask_operations({})
        results = {
            place: self._finish(state, [cursor.first + output for cursor, output in zip(cursors, place)])
            for place, state in states.items()
        }
        # The stores come last, because no compiler would move a later load ahead of them.
        for place in self._stored_places():
            self._store(k, cursors, place, results, live)

    def _places(self) -> Iterator[Place]:
        """Yields the outputs of a patch in the order of memory."""
        order = self._shape.order
        for outputs in itertools.product(*(self._runs[dim].outputs for dim in order)):
            yield tuple(outputs[order.index(dim)] for dim in range(len(order)))

    def _stored_places(self) -> Iterator[Place]:
        return (place for place in self._places() if place[self._inner] % self.plan.store == 0)

    def _patch(self, k: TileKernel, fold: Fold, cursors: Sequence[_Cursor], first_steps: Sequence[sympy.Expr]) -> Patch:
        k.mask_operations({})
        lines = [cursors[dim].line(step) for dim, step in zip(self._shape.folded_dims, first_steps)]
        chunks: dict[Place, list[State]] = {}

        def load(place: Place) -> State:
            within = place[self._inner] % self.plan.chunk if self.plan.chunk > 1 else 0
            start = _moved(place, self._inner, -within)
            if start not in chunks:
                chunks[start] = self._read(k, fold, cursors, start)
            return chunks[start][within]

        return Patch(fold, lines, load)

    def _read(self, k: TileKernel, fold: Fold, cursors: Sequence[_Cursor], place: Place) -> list[State]:
        """Loads the chunk at ``place`` from each source, and returns the states of its elements."""
        inputs = [cursor.input(position) for cursor, position in zip(cursors, place)]
        masks = {
            name: mask for cursor, each in zip(cursors, inputs) for name, mask in cursor.masks(each.inside).items()
        }
        inside, chunk, loaded = all_of(*masks.values()), self.plan.chunk, []
        for source, identity, dtype in zip(self._inputs, fold.identity, fold.computed_dtypes):
            tile = k.read(source, [each.index for each in inputs], masks, Padding(inside, identity))
            if chunk > 1:
                tile = k.let("loaded", k.broadcast(tile, [self._rows, chunk]))
            loaded.append([k.register(column, dtype) for column in unpacked(k, tile, self._rows, chunk)])
        k.mask_operations({})
        return list(map(fold.completed, zip(*loaded)))

    def _folded(self, k: TileKernel, fold: Fold, cursors: Sequence[_Cursor]) -> dict[Place, State]:
        patch = self._patch(k, fold, cursors, [sympy.S.Zero] * len(self._shape.windows))
        return {place: patch.result(place) for place in self._places()}

    def _folded_in_loops(self, k: TileKernel, fold: Fold, cursors: Sequence[_Cursor]) -> dict[Place, State]:
        """Folds windows that are too long to unroll, or have a symbolic length, with a loop for each dimension."""
        shape, types = [self._rows, self.plan.lanes], fold.computed_dtypes
        starts = [
            f"tl.full({shape}, float('{value}'), {triton_type(dtype)})" for value, dtype in zip(fold.identity, types)
        ]
        totals = {
            place: tuple(k.register(k.let("total", start), dtype) for start, dtype in zip(starts, types))
            for place in self._places()
        }
        with contextlib.ExitStack() as loops:
            first_steps = []
            for dim in reversed(self._shape.folded_dims):
                counter = loops.enter_context(k.loop(0, self._runs[dim].window.widest, self.plan.unroll))
                first_steps.append(k.index("first_step", f"{counter} + tl.zeros([1, 1], {k.index_dtype})"))
            patch = self._patch(k, fold, cursors, first_steps[::-1])
            results = {place: patch.result(place, total) for place, total in totals.items()}
            for place, result in results.items():
                for total, value, dtype in zip(totals[place], result, types):
                    k.line(f"{total} = {value}.to({triton_type(dtype)})")
        return totals

    def _store(
        self, k: TileKernel, cursors: Sequence[_Cursor], place: Place, results: dict[Place, Any], live: str | None
    ) -> None:
        width, rows = self.plan.store, self._rows
        index = [cursor.first + output for cursor, output in zip(cursors, place)]
        # A run that is longer than its axis has no results past the end, and those columns are masked.
        columns = [results.get(_moved(place, self._inner, step), results[place]) for step in range(width)]
        tiles = [[k.broadcast(str(value), [rows, self.plan.lanes]) for value in values] for values in zip(*columns)]
        if width > 1:
            index[self._inner] = k.index("column", f"{k.text(index[self._inner])} + {k.arange(width, 1, 2)}")
            tiles = [[packed([f"tl.reshape({each}, [{rows}])" for each in tile], [rows])] for tile in tiles]
        ends = [*place[: self._inner], place[self._inner] + width - 1, *place[self._inner + 1 :]]
        exists = [
            k.condition("exists", f"{k.text(at)} < {k.text(run.window.bins)}")
            for at, end, run in zip(index, ends, self._runs)
            if run.may_lack(end)
        ]
        k.store_tile(k.offset(index), [tile for (tile,) in tiles], live, *exists)

    def _maximum(self, k: TileKernel, a: Any, b: Any) -> Any:
        larger = k.let("larger", f"tl.maximum({a}, {b}, tl.PropagateNan.ALL)")
        return k.register(larger, self._shape.fold.computed_dtypes[0])


def _moved(place: Place, dim: int, distance: int) -> Place:
    return (*place[:dim], place[dim] + distance, *place[dim + 1 :])
