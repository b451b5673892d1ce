"""Chooses how a pooling kernel spreads its work over threads and programs. The limits were fitted on an H100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.common.target import SECTOR_BYTES, VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows import Axis

_THREADS = 128  # A program has this many threads, unless one window needs more.
_MOST_THREADS = 512
_RESIDENT_THREADS = 960  # It takes about this many threads on each multiprocessor to keep the memory busy.
_PLENTY = 4  # With this many times the resident threads, a kernel can give up threads to do less work in all.
_PROGRAM_BYTES = 2000  # Programs start at a fixed rate, so each has to move this much to keep the memory busy.
_INDEX_BYTES = 8

# A kernel unrolls at most this many steps through a window. Vector loads and symbolic sizes take more registers.
UNROLL = 40
_UNROLL_OF_ROW_VECTORS, _UNROLL_OF_CHANNEL_VECTORS = 16, 24
_UNROLL_IF_SYMBOLIC, _UNROLL_OF_SYMBOLIC_LOOP = 24, 12

MANY_CHANNELS = 8  # This many channels are worth loading side by side even when they are not aligned.
_FEW_RESULTS = 3  # With more results for each window, combining the lanes takes much of the time.
_SMALL_WINDOW = 16  # In a window of up to this many elements, working out symbolic bounds takes much of the time.
_SHORT_ROW = 64  # A thread gets too little work from a window that is one row of up to this length.
# Along rows, a thread makes about this many scalar loads, or this many vector loads.
_SCALAR_LOADS, _VECTOR_LOADS = 24, 8
_MOST_THREADS_PER_ROW = 256
_THREADS_OF_A_LONG_ROW = 8  # With fewer, each scalar load of a warp would touch a cache line for every few threads.
# Across channels, a thread takes at most this many channels. Each index takes a register of its own.
_CHANNELS_PER_THREAD, _CHANNELS_WITH_INDICES = 8, 2
_MOST_LANES_ACROSS_CHANNELS = 128
# A thread's walk through its window counts as long from this many steps, and is never cut below the second number.
_LONG_WALK, _SHORTEST_WALK = 64, 8


@dataclass(frozen=True)
class PoolShape:
    axes: Sequence[Axis]
    lane_axis: int  # This is the pooled axis with the smallest stride.
    outputs: int
    run: int  # This many elements lie side by side before the lane axis advances, as channels do if they are last.
    aligned: int  # This power of two divides the start of every contiguous stretch of memory.
    itemsize: int
    with_indices: bool
    results: int  # Each window gives this many results.
    multiprocessors: int

    @property
    def width(self) -> int:
        return max(hint(self.axes[self.lane_axis].exactly_widest), 1)

    @property
    def window(self) -> int:
        return math.prod(max(hint(axis.exactly_widest), 1) for axis in self.axes)

    @property
    def vector(self) -> int:
        return min(self.aligned, VECTOR_BYTES // self.itemsize)

    @property
    def output_bytes(self) -> int:
        return self.itemsize + _INDEX_BYTES * self.with_indices

    @property
    def spans_channels(self) -> bool:
        """Whether threads should take neighbouring channels. A few unaligned channels are treated as a strided row."""
        return self.run > 1 and (self.run >= MANY_CHANNELS or self.aligned > 1)

    @property
    def resident(self) -> int:
        """About how many threads it takes to keep the memory of the whole GPU busy."""
        return _RESIDENT_THREADS * self.multiprocessors


@dataclass(frozen=True)
class PoolPlan:
    block: int  # A program computes this many windows.
    lanes: int  # It loads this many elements of a window's row side by side.
    warps: int
    unroll: int = UNROLL  # It takes at most this many steps through a window before it needs a loop.
    parts: int = 1  # This many programs share each window. With more than one, a second kernel combines them.


def split_axis(axes: Sequence[Axis]) -> int:
    """Returns the axis along which windows are cut into parts. It is the outermost, so the parts stay in order."""
    return next((number for number, axis in enumerate(axes) if axis.widest != 1), 0)


def plan_pool(shape: PoolShape) -> PoolPlan:
    plan = _across_channels(shape) if shape.spans_channels else _along_rows(shape)
    has_plenty = shape.outputs * plan.lanes >= _PLENTY * shape.resident
    if shape.results > _FEW_RESULTS and plan.lanes > 1 and not shape.spans_channels and has_plenty:
        plan = _with_half_the_lanes(plan)
    return plan if all(axis.is_static for axis in shape.axes) else _for_symbolic_sizes(shape, plan)


def _with_half_the_lanes(plan: PoolPlan) -> PoolPlan:
    return replace(plan, block=2 * plan.block, lanes=plan.lanes // 2)


def _for_symbolic_sizes(shape: PoolShape, plan: PoolPlan) -> PoolPlan:
    """Gives each thread more work, since every window now costs divisions, and unrolls less to save registers."""
    has_plenty = shape.outputs >= _PLENTY * shape.resident
    if shape.spans_channels and shape.aligned == 1 and has_plenty:
        if shape.itemsize == 2 and not shape.with_indices and shape.outputs >= 2 * _PLENTY * shape.resident:
            return replace(plan, block=4 * plan.block, unroll=_UNROLL_OF_SYMBOLIC_LOOP)
        if shape.window <= _SMALL_WINDOW:
            plan = replace(plan, block=2 * plan.block)
    if not shape.spans_channels and shape.window > shape.width:
        if 1 < shape.width <= plan.lanes <= WARP // 2:
            plan = _with_half_the_lanes(plan)
        while _can_spare_lanes(shape, plan.lanes):
            plan = _with_half_the_lanes(plan)
        if has_plenty and _is_light(shape, plan.block):
            plan = replace(plan, block=2 * plan.block)
    unrolls_more = _steps(shape, plan.lanes) <= _UNROLL_IF_SYMBOLIC or len(shape.axes) == 3
    return replace(plan, unroll=_UNROLL_IF_SYMBOLIC if unrolls_more else _UNROLL_OF_SYMBOLIC_LOOP)


def _can_spare_lanes(shape: PoolShape, lanes: int) -> bool:
    """Whether each lane takes at most two elements of a row, and half as many would fill the GPU with no new loop."""
    if lanes == 1 or shape.width > 2 * lanes or shape.outputs * lanes < _PLENTY * shape.resident:
        return False
    return not _steps(shape, lanes) <= _UNROLL_IF_SYMBOLIC < _steps(shape, lanes // 2)


def _is_light(shape: PoolShape, block: int) -> bool:
    """Whether a program with ``block`` windows moves too few bytes to keep the memory busy."""
    elements = math.prod(hint(each.size) / max(hint(each.bins), 1) for each in shape.axes)
    return block * (shape.itemsize * elements + shape.output_bytes) < _PROGRAM_BYTES


def _steps(shape: PoolShape, lanes: int) -> int:
    return shape.window // shape.width * math.ceil(shape.width / lanes)


def _along_rows(shape: PoolShape) -> PoolPlan:
    """A few threads share each window: enough to load whole sectors, and too few for combining them to matter."""
    axis = shape.axes[shape.lane_axis]
    vectorises = shape.run == 1 and axis.is_even and axis.widest.is_number
    vector = math.gcd(shape.vector, shape.width) if vectorises else 1
    across = ceil_pow2(math.ceil(shape.width / vector))
    loads_per_thread = _SCALAR_LOADS if vector == 1 else _VECTOR_LOADS
    threads = min(ceil_pow2(math.ceil(shape.window / (vector * loads_per_thread))), across, WARP)
    if vector == 1 and shape.width >= _SHORT_ROW:
        threads = max(threads, _THREADS_OF_A_LONG_ROW)
    # With few windows, latency decides, so more threads share each. Beyond one warp, each keeps four loads in a row.
    most = max(min(across, WARP), min(across // 4, _MOST_THREADS_PER_ROW))
    while shape.outputs * threads < shape.resident // 2 and threads < most:
        threads *= 2
    block = max(_THREADS // threads, 1)
    has_little_work = _is_light(shape, block) or shape.window == shape.width <= _SHORT_ROW
    if shape.outputs * threads >= _PLENTY * shape.resident and has_little_work:
        block *= 2
    # A warp whose threads each walk a long row of their own touches many cache lines with every load. So up to four
    # threads share a row, as long as each keeps four of its elements.
    if vector == 1 and len(shape.axes) < 3 and (wider := min(floor_pow2(shape.width // 4), 4)) > threads:
        block, threads = block * 2 // wider, wider
    lanes, unroll = threads * vector, UNROLL if vector == 1 else _UNROLL_OF_ROW_VECTORS
    return PoolPlan(block, lanes, max(threads, _THREADS) // WARP, unroll, _parts(shape, lanes, shape.outputs * threads))


def _across_channels(shape: PoolShape) -> PoolPlan:
    """Each thread takes a vector of channels through a window. Threads share a window only to fill the GPU."""
    vector, lanes = min(shape.vector, _CHANNELS_WITH_INDICES if shape.with_indices else _CHANNELS_PER_THREAD), 1
    while shape.outputs * lanes // vector < shape.resident:
        can_widen = 2 * lanes <= min(shape.width, _MOST_LANES_ACROSS_CHANNELS)
        if can_widen and shape.window >= lanes * (_SHORTEST_WALK if vector <= 2 else _LONG_WALK):
            lanes *= 2
        elif vector > 2:
            vector //= 2
        else:
            break
    if shape.with_indices and lanes == 1 and shape.itemsize == 2:
        vector = 1  # A half-precision value that is loaded alone needs no unpacking before it is compared.
    threads_per_sector = max(SECTOR_BYTES // (vector * shape.itemsize), 1)
    threads = min(max(_THREADS, lanes * threads_per_sector), _MOST_THREADS)
    unroll = UNROLL if vector <= 2 else _UNROLL_OF_CHANNEL_VECTORS
    parts = _parts(shape, lanes, shape.outputs * lanes // vector)
    return PoolPlan(threads // lanes * vector, lanes, threads // WARP, unroll, parts)


def _parts(shape: PoolShape, lanes: int, threads: int) -> int:
    """Splitting windows takes a second kernel, which pays only if the GPU is half idle and each walk is long."""
    outermost = split_axis(shape.axes)
    steps_along = hint(shape.axes[outermost].widest) // (lanes if outermost == shape.lane_axis else 1)
    steps = shape.window // lanes
    if 2 * threads >= shape.resident or steps < _LONG_WALK:
        return 1
    wanted = ceil_pow2(shape.resident // max(threads, 1))
    return min(wanted, floor_pow2(steps_along), floor_pow2(steps // _SHORTEST_WALK))
