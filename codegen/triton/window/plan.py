"""Chooses the patch that each thread of the window kernel computes, by estimating the time of each candidate."""

import functools
import itertools
import math
from collections.abc import Iterator

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.folds import Sum
from inductor_ext.codegen.common.target import VECTOR_BYTES
from inductor_ext.codegen.common.windows import Window
from inductor_ext.codegen.triton.window.cost import Estimate, Work, estimate, work_of
from inductor_ext.codegen.triton.window.runs import Run
from inductor_ext.codegen.triton.window.shape import WindowPlan, WindowShape

_LONGEST_UNROLLED = 64  # A window with more taps always gets a loop.
_SHORTEST_LOOPED = 8  # One with fewer never does, unless their number is symbolic.
_LONGEST_RUN = 32
_MOST_STORES = 16  # Each store repeats the code of the fused consumers.
_LOOP_UNROLLS, _NESTED_UNROLLS = (1, 2, 3, 4, 8), (1, 2, 3)
# A thread may use its position and its weights for this many planes. With symbolic sizes, those cost it more.
_PLANES, _PLANES_IF_SYMBOLIC = (1, 2, 4, 8), (1, 2, 4, 8, 16)


def plan_windows(shape: WindowShape) -> tuple[WindowPlan, float] | None:
    """Returns the fastest plan with its time, or None if one kernel cannot fold all these dimensions."""
    times = ((plan, each.microseconds(shape.multiprocessors)) for plan, each in candidates(shape))
    return min(times, key=lambda pair: pair[1], default=None)


def candidates(shape: WindowShape) -> Iterator[tuple[WindowPlan, Estimate]]:
    """Yields the plans that fit a thread's registers, and that Triton builds in reasonable time."""
    inner = shape.order[-1]
    # The rows that no window reads are never fetched.
    fetched = [
        hint(window.size) if dim == inner else min(hint(window.size), hint(window.bins) * hint(window.widest))
        for dim, window in enumerate(shape.all_windows)
    ]
    elements = math.prod(fetched), math.prod(map(hint, shape.result_size))

    @functools.cache
    def work(dim: int, length: int, unroll: int, chunk: int) -> Work:
        run = Run(shape.all_windows[dim], length, unroll * (dim in shape.windows))
        return work_of(run, dim in shape.windows, shape.fold.is_associative, chunk)

    for plan in _plans(shape):
        parts = [
            work(dim, length, plan.unroll, plan.chunk if dim == inner else 1) for dim, length in enumerate(plan.patch)
        ]
        estimated = estimate(shape, plan, parts, elements)
        # The smallest loop is always allowed, so that every single dimension has a plan.
        if estimated.is_feasible or (plan.unroll == 1 and max(plan.patch) == plan.lanes == 1):
            yield plan, estimated


def _plans(shape: WindowShape) -> Iterator[WindowPlan]:
    widest = [window.widest for window in shape.windows.values()]
    unrolls = [0] if all(each.is_number and each <= _LONGEST_UNROLLED for each in widest) else []
    if len(widest) == 1 and not (widest[0].is_number and widest[0] < _SHORTEST_LOOPED):
        unrolls += _LOOP_UNROLLS
    elif isinstance(shape.fold, Sum) and not any(each.is_number for each in widest):
        unrolls += _NESTED_UNROLLS  # Nested loops take the taps out of order, which only a sum allows.
    for unroll in unrolls:
        lengths = [[1]] * len(shape.size)
        for dim, window in shape.windows.items():
            lengths[dim] = [1] if unroll else _run_lengths(window)
        if (planes := _dim_of_planes(shape)) is not None:
            counts = _PLANES if all(each.is_static for each in shape.windows.values()) else _PLANES_IF_SYMBOLIC
            lengths[planes] = [each for each in counts if each <= hint(shape.size[planes])] or [1]
        widths = {each: list(_widths(shape, each, unroll)) for each in lengths[shape.order[-1]]}
        for patch in itertools.product(*lengths):
            for lanes, chunk, store in widths[patch[shape.order[-1]]]:
                if math.prod(patch) // store <= _MOST_STORES or patch == tuple(map(min, lengths)):
                    yield WindowPlan(patch, lanes, chunk, store, unroll)


def _run_lengths(window: Window) -> list[int]:
    """Offers powers of two, and the lengths that cut the axis into a few equal runs."""
    if not window.period:
        return [1]
    periods = math.ceil(hint(window.bins) / window.period.outputs)
    counts = {1, 2, 4, 8, 16}
    if window.bins.is_number:
        counts = {min(count, periods) for count in counts}
        counts |= {math.ceil(periods / math.ceil(periods / count)) for count in counts}
    lengths = {count * window.period.outputs for count in counts if count}
    return sorted({1, *(length for length in lengths if length <= _LONGEST_RUN)})


def _dim_of_planes(shape: WindowShape) -> int | None:
    """Returns the dimension without windows along which a thread takes several outputs. It is the fastest long one."""
    plain = [dim for dim in reversed(shape.order[:-1]) if dim not in shape.windows]
    return max(plain, key=lambda dim: min(hint(shape.size[dim]), _PLANES[-1]), default=None)


def _widths(shape: WindowShape, length: int, unroll: int) -> Iterator[tuple[int, int, int]]:
    """Yields the lanes, the chunk and the store that can go with a run of ``length`` along the innermost dimension."""
    inner = shape.order[-1]
    read, written = (VECTOR_BYTES // max(sizes) for sizes in (shape.read_bytes, shape.written_bytes))
    if inner not in shape.windows:
        most = min(shape.aligned, read, written)
        yield from ((lanes, 1, 1) for lanes in {1, max(most // 4, 1), max(most // 2, 1), most})
        return
    run = Run(shape.windows[inner], length, unroll)
    chunk = math.gcd(shape.aligned, read, 0 if run.items == 1 else run.advance) if run.is_regular else 1
    yield 1, chunk, math.gcd(length, written)
