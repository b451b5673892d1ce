"""How a convolution kernel spreads its work over lanes, warps and programs. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from inductor_ext._filter import Filter
from inductor_ext.codegen.target import VECTOR_BYTES, WARP, ceil_pow2

SHORT_FILTER = 8  # taps
_THREADS = 128


@dataclass(frozen=True)
class ConvShape:
    filter: Filter
    batch: int
    channels: int  # of the output
    length: int  # of the output
    reads_channels_last: bool
    writes_channels_last: bool
    aligned: int  # a power of two that divides the length of every input row, and its start
    itemsize: int
    multiprocessors: int


@dataclass(frozen=True)
class ConvPlan:
    """A tile is ``items`` runs of outputs. Its second axis is either ``channels`` or the ``chunk`` of a load."""

    items: int
    run: int = 1  # neighbouring outputs, which share their inputs in registers
    channels: int = 1
    chunk: int = 1  # neighbouring inputs in one load
    warps: int = _THREADS // WARP
    parts: int = 1  # programs that share the sum of a weight's gradient


@dataclass(frozen=True)
class GemmPlan:
    channels: int
    positions: int
    terms: int
    warps: int
    stages: int


def plan_conv(shape: ConvShape) -> ConvPlan:
    vector, taps = VECTOR_BYTES // shape.itemsize, shape.filter.taps
    length, channels = ceil_pow2(shape.length), ceil_pow2(shape.channels)
    if shape.reads_channels_last != shape.writes_channels_last and shape.filter.group_outputs == 1:
        return ConvPlan(min(length, 64), channels=min(channels, 64))
    if shape.writes_channels_last:
        run = min(4 if taps <= SHORT_FILTER else 16, length)
        width = min(channels, WARP * (vector if taps <= SHORT_FILTER else 2))
        return ConvPlan(min(_THREADS // WARP, length // run), run, width)
    if shape.filter.group_outputs >= 8:
        return ConvPlan(min(length, 4 * _THREADS), channels=min(channels, 16))
    if taps > SHORT_FILTER and length >= 16:
        return ConvPlan(_THREADS, run=16, chunk=vector)
    if shape.aligned >= vector and length >= vector:
        return ConvPlan(_THREADS, run=vector, chunk=vector)
    items = min(length, 4 * _THREADS)
    return ConvPlan(items, channels=min(channels, 8 * _THREADS // items))


def plan_weight_gradient(shape: ConvShape) -> ConvPlan:
    """Each lane has an accumulator for every tap, so a lane is a whole thread."""
    vector = VECTOR_BYTES // shape.itemsize
    if shape.reads_channels_last:
        run, channels = min(8, ceil_pow2(shape.length)), min(ceil_pow2(shape.channels), 2 * WARP)
        items, chunk, warps = 1, 1, 1
    else:
        run, channels = vector, 1
        items = min(ceil_pow2(math.ceil(shape.length / run)), WARP)
        chunk, warps = vector, 1
    steps = shape.batch * math.ceil(shape.length / (items * run))
    wanted = math.ceil(64 * shape.multiprocessors / math.ceil(shape.channels / channels))
    return ConvPlan(items, run, channels, chunk, warps, parts=max(min(wanted, steps // 8), 1))


def plan_gemm(shape: ConvShape) -> GemmPlan:
    channels = min(max(ceil_pow2(shape.filter.group_outputs), 16), 128)
    positions = min(max(ceil_pow2(shape.length), 16), 128)
    return GemmPlan(
        channels,
        positions,
        min(max(ceil_pow2(shape.filter.terms), 16), 32),
        warps=8 if channels * positions > 8192 else 4,
        stages=3,
    )
