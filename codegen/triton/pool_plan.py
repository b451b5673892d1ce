"""How a pooling kernel spreads its work over lanes, warps and programs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from inductor_ext._bins import Axis
from inductor_ext.codegen.triton.target import VECTOR_BYTES, WARP, ceil_pow2, floor_pow2, hint


@dataclass(frozen=True)
class PoolShape:
    axes: Sequence[Axis]
    lane_axis: int  # the pooled axis with the smallest stride
    outputs: int
    run: int  # elements that lie side by side in memory before the lane axis advances: channels, if they are last
    aligned: int  # a power of two that divides the start of every run or row
    itemsize: int
    with_indices: bool
    multiprocessors: int


@dataclass(frozen=True)
class PoolPlan:
    block: int  # windows per program
    lanes: int  # elements of a window's row that are loaded side by side
    warps: int
    unroll: int = 32  # most loads per lane in straight-line code
    vector: int = 1  # loads start at a multiple of this; the lanes must then span the whole row
    group: int = 1  # neighbouring windows that share their loads; likewise
    parts: int = 1  # pieces of each window that go to different programs


def plan_pool(shape: PoolShape) -> PoolPlan:
    width = hint(shape.axes[shape.lane_axis].widest)
    if shape.run > 1:
        return PoolPlan(block=1024, lanes=1, warps=4)
    lanes = min(ceil_pow2(width), 32)
    return PoolPlan(block=256 // lanes, lanes=lanes, warps=4)
