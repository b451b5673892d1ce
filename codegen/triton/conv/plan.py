"""How a convolution kernel spreads its work over lanes, warps and programs. The constants were fitted on an H100."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inductor_ext.codegen.common.arithmetic import ceil_pow2
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost

LONG_RUN = 16  # outputs
SHORT_FILTER = 8  # taps
SHARING_CHANNELS = 8  # outputs of one group, from which on a tile of them loads its inputs once
UNROLLED_TAPS = 32
_THREADS = 128
_SHORTEST_BLOCK = 6  # taps; in shorter blocks a run shares too few inputs
# What a thread's straight-line code may hold. Triton's build time grows with loads and stores times operations.
_MOST_INPUTS = 96
_MOST_GRADIENT_PRODUCTS = 512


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
    taps: int = UNROLLED_TAPS  # in straight-line code; a longer filter loops over blocks of this many

    def blocks(self, conv: Filter) -> list[int]:
        """How many taps the loop's body spells out, if there is a loop, and how many are left after it."""
        return [conv.taps] if conv.taps <= self.taps else list(filter(None, [self.taps, conv.taps % self.taps]))

    def loads(self, conv: Filter) -> int:
        """About how many loads of the input a kernel spells out for each input channel."""
        outputs = range(self.run)
        return sum(
            len({conv.position(output, tap) // self.chunk for output in outputs for tap in range(taps)})
            for taps in self.blocks(conv)
        )

    def cost(self, conv: Filter, read: BuildCost = ACCESS) -> BuildCost:
        """That of the forward kernel, if each load of the input costs ``read``."""
        tap = ACCESS + BuildCost(0, self.run)
        loads = (read + BuildCost(0, self.chunk - 1)) * self.loads(conv)
        return (tap * sum(self.blocks(conv)) + loads) * conv.group_inputs

    def with_half_the_run(self) -> "ConvPlan":
        return replace(self, run=self.run // 2, chunk=min(self.chunk, self.run // 2))

    def has_few_inputs(self, conv: Filter) -> bool:
        return self.loads(conv) * self.chunk * conv.group_inputs <= _MOST_INPUTS


@dataclass(frozen=True)
class GemmPlan:
    channels: int
    positions: int
    terms: int
    warps: int
    stages: int


def plan_conv(shape: ConvShape) -> ConvPlan:
    """The fastest plan that builds quickly. A large stride or dilation keeps a run from sharing its inputs."""
    for plan in _with_shorter_runs(_fastest(shape)):
        for taps in range(UNROLLED_TAPS, _SHORTEST_BLOCK - 1, -1):
            blocked = replace(plan, taps=taps)
            if sum(blocked.blocks(shape.filter)) <= UNROLLED_TAPS and blocked.has_few_inputs(shape.filter):
                return blocked
    return blocked  # it loads each term once, and a filter with many inputs has few terms


def _with_shorter_runs(plan: ConvPlan) -> Iterator[ConvPlan]:
    yield plan
    while plan.run > 1:
        yield (plan := plan.with_half_the_run())


def _fastest(shape: ConvShape) -> ConvPlan:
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
    # Its sources have a channel for each input of a group, and it has no loop over taps.
    single = replace(shape.filter, group_inputs=1)
    plans = list(_with_shorter_runs(ConvPlan(items, run, channels, chunk, warps, taps=single.taps)))
    short = (each for each in plans if each.has_few_inputs(single) and each.run * each.taps <= _MOST_GRADIENT_PRODUCTS)
    plan = next(short, plans[-1])
    steps = shape.batch * math.ceil(shape.length / (items * plan.run))
    programs = (32 if shape.filter.taps <= SHORT_FILTER else 64) * shape.multiprocessors
    wanted = math.ceil(programs / math.ceil(shape.channels / channels))
    return replace(plan, parts=max(min(wanted, steps // 8), 1))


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
