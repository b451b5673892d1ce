"""How a convolution kernel spreads its work over lanes, warps and programs. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from inductor_ext._filter import Filter
from inductor_ext.codegen.target import VECTOR_BYTES, WARP, ceil_pow2

SHORT_FILTER = 8  # taps
SHARING_CHANNELS = 8  # outputs of one group, from which on a tile of them loads its inputs once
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
    output_aligned: int  # one that divides the length of every output row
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
    if shape.reads_channels_last and not shape.writes_channels_last and shape.filter.group_outputs == 1:
        return _transposing(shape)
    if shape.writes_channels_last and taps > SHORT_FILTER:
        return ConvPlan(1, min(length, 32), min(channels, _THREADS), warps=max(min(channels, _THREADS) // WARP, 1))
    if shape.writes_channels_last:
        run = min(length, 4)
        return ConvPlan(min(_THREADS // WARP, length // run), run, min(channels, WARP * vector))
    if shape.filter.group_outputs >= SHARING_CHANNELS:
        width = 8 if shape.channels > shape.filter.group_outputs and shape.filter.group_outputs % 16 else 16
        # Each thread loads every weight of the tile, so the tile has few threads and many positions for each.
        return ConvPlan(min(length, 256 if shape.filter.terms <= 12 else 128), channels=min(channels, width), warps=1)
    if taps > SHORT_FILTER and length >= 32:
        if shape.aligned >= vector > 2:
            return ConvPlan(_THREADS, 16, chunk=vector)
        return ConvPlan(_THREADS, 8, chunk=8) if taps <= 12 else ConvPlan(WARP, 16, chunk=16, warps=1)
    if shape.aligned >= vector and length >= vector:
        return ConvPlan(_THREADS, run=vector, chunk=vector)
    if shape.output_aligned >= 4:
        return ConvPlan(_THREADS, run=4, chunk=4)
    items = min(length, 4 * _THREADS)
    return ConvPlan(items, channels=min(channels, 8 * _THREADS // items))


def _transposing(shape: ConvShape) -> ConvPlan:
    length, channels = ceil_pow2(shape.length), ceil_pow2(shape.channels)
    if length < 64 or (shape.filter.taps <= SHORT_FILTER and shape.itemsize == 2 and shape.output_aligned < 8):
        return ConvPlan(min(length, 64), channels=min(channels, 64))
    if shape.filter.taps > 16:
        return ConvPlan(4, 32, min(channels, 32))
    run = 8 if shape.filter.taps <= SHORT_FILTER else 16
    return ConvPlan(64 // run, run, min(channels, 64))


def plan_weight_gradient(shape: ConvShape) -> ConvPlan:
    """Each lane has an accumulator for every tap, so a lane is a whole thread."""
    vector = VECTOR_BYTES // shape.itemsize
    if shape.reads_channels_last:
        run, channels = min(16, ceil_pow2(shape.length)), min(ceil_pow2(shape.channels), 2 * WARP)
        items, chunk, warps = 1, 1, 1
    else:
        run, channels = vector, 1
        items = min(ceil_pow2(math.ceil(shape.length / run)), WARP)
        chunk, warps = vector, 1
    steps = shape.batch * math.ceil(shape.length / (items * run))
    programs = (32 if shape.filter.taps <= SHORT_FILTER else 64) * shape.multiprocessors
    wanted = math.ceil(programs / math.ceil(shape.channels / channels))
    return ConvPlan(items, run, channels, chunk, warps, parts=max(min(wanted, steps // 8), 1))


def plan_gemm(shape: ConvShape) -> GemmPlan:
    channels = min(max(ceil_pow2(shape.filter.group_outputs), 16), 128)
    positions = min(max(ceil_pow2(shape.length), 16), 64 if channels == 128 else 128)
    return GemmPlan(
        channels,
        positions,
        min(max(ceil_pow2(shape.filter.terms), 16), 32),
        warps=4,
        stages=3,
    )
