"""How a pooling kernel spreads its work over lanes, warps and programs. The constants were fitted on an H100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows import Axis

_THREADS = 128
UNROLL = 40
_PROGRAM_BYTES = 2000


@dataclass(frozen=True)
class PoolShape:
    axes: Sequence[Axis]
    lane_axis: int  # the pooled axis with the smallest stride
    outputs: int
    run: int  # elements that lie side by side in memory before the lane axis advances: channels, if they are last
    aligned: int  # a power of two that divides the start of every run or row
    itemsize: int
    with_indices: bool
    results: int  # of each window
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
        return self.itemsize + 8 * self.with_indices

    @property
    def resident(self) -> int:
        """About as many threads as it takes to keep the memory busy."""
        return 960 * self.multiprocessors


@dataclass(frozen=True)
class PoolPlan:
    block: int  # windows per program
    lanes: int  # elements of a window's row that are loaded side by side
    warps: int
    unroll: int = UNROLL  # most steps in straight-line code
    parts: int = 1  # pieces of each window that go to different programs


def split_axis(axes: Sequence[Axis]) -> int:
    """The axis along which windows are cut into parts: the outermost, so that the parts follow in row-major order."""
    return next((number for number, axis in enumerate(axes) if axis.widest != 1), 0)


def plan_pool(shape: PoolShape) -> PoolPlan:
    channels_last = shape.run > 1 and (shape.run >= 8 or shape.aligned > 1)
    plan = _across_channels(shape) if channels_last else _along_rows(shape)
    if shape.results > 3 and plan.lanes > 1 and not channels_last and shape.outputs * plan.lanes >= 4 * shape.resident:
        plan = _with_half_the_lanes(plan)  # they are combined once for each result
    return plan if all(axis.is_static for axis in shape.axes) else _for_symbolic_sizes(shape, plan, channels_last)


def _with_half_the_lanes(plan: PoolPlan) -> PoolPlan:
    return replace(plan, block=2 * plan.block, lanes=plan.lanes // 2)


def _for_symbolic_sizes(shape: PoolShape, plan: PoolPlan, channels_last: bool) -> PoolPlan:
    """Each window costs divisions, and each unrolled row keeps an address in registers."""
    if channels_last and shape.aligned == 1 and shape.window <= 16 and shape.outputs >= 4 * shape.resident:
        plan = replace(plan, block=2 * plan.block)
    if not channels_last and 1 < shape.width <= plan.lanes <= 16 and shape.window > shape.width:
        plan = _with_half_the_lanes(plan)
    steps = shape.window // shape.width * math.ceil(shape.width / plan.lanes)
    return replace(plan, unroll=24 if steps <= 24 or len(shape.axes) == 3 else 12)


def _along_rows(shape: PoolShape) -> PoolPlan:
    """A few threads share each window: enough to load whole sectors, too few for combining them to matter."""
    axis = shape.axes[shape.lane_axis]
    vectorises = shape.run == 1 and axis.is_even and axis.widest.is_number
    vector = math.gcd(shape.vector, shape.width) if vectorises else 1
    across = ceil_pow2(math.ceil(shape.width / vector))
    loads_per_thread = 24 if vector == 1 else 8
    threads = min(ceil_pow2(math.ceil(shape.window / (vector * loads_per_thread))), across, WARP)
    # With few windows, latency decides. Past one warp, threads come only while they stay busy.
    most = max(min(across, WARP), min(across // 4, 256))
    while shape.outputs * threads < shape.resident // 2 and threads < most:
        threads *= 2
    block = max(_THREADS // threads, 1)
    # Programs start at a fixed rate, so with plenty of them each must bring enough bytes.
    elements = math.prod(hint(each.size) / max(hint(each.bins), 1) for each in shape.axes)
    light = block * (shape.itemsize * elements + shape.output_bytes) < _PROGRAM_BYTES
    if shape.outputs * threads >= 4 * shape.resident and (light or shape.window == shape.width <= 64):
        block *= 2
    # A warp whose threads each walk a long row of their own touches many cache lines with every load.
    if vector == 1 and len(shape.axes) < 3 and (wider := min(floor_pow2(shape.width // 4), 4)) > threads:
        block, threads = block * 2 // wider, wider
    plan = PoolPlan(block, threads * vector, max(threads, _THREADS) // WARP, UNROLL if vector == 1 else 16)
    return replace(plan, parts=_parts(shape, plan.lanes, shape.outputs * threads))


def _across_channels(shape: PoolShape) -> PoolPlan:
    """Each thread takes a vector of channels through the window. Lanes join in only if the device is not full."""
    vector, lanes = min(shape.vector, 2 if shape.with_indices else 8), 1
    while shape.outputs * lanes // vector < shape.resident:
        can_widen = 2 * lanes <= min(shape.width, 128)
        if can_widen and (shape.window >= 64 * lanes or (vector <= 2 and shape.window >= 8 * lanes)):
            lanes *= 2
        elif vector > 2:
            vector //= 2
        else:
            break
    if shape.with_indices and lanes == 1 and shape.itemsize == 2:
        vector = 1  # halves that are loaded alone are compared as they are
    sector = max(32 // (vector * shape.itemsize), 1)
    threads = min(max(_THREADS, lanes * sector), 512)
    parts = _parts(shape, lanes, shape.outputs * lanes // vector)
    return PoolPlan(threads // lanes * vector, lanes, threads // WARP, UNROLL if vector <= 2 else 24, parts)


def _parts(shape: PoolShape, lanes: int, threads: int) -> int:
    """A second kernel pays off only when the device is far from full and each thread has a long way to go."""
    outermost = split_axis(shape.axes)
    steps_along = hint(shape.axes[outermost].widest) // (lanes if outermost == shape.lane_axis else 1)
    steps = shape.window // lanes
    if 2 * threads >= shape.resident or steps < 64:
        return 1
    return min(ceil_pow2(shape.resident // max(threads, 1)), floor_pow2(steps_along), floor_pow2(steps // 8))
