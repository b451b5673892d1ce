"""Chooses how a conv1d kernel spreads its work over threads and programs. The limits were fitted on an H100.

A *run* is a few neighbouring outputs that one thread computes, and which share their inputs in registers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inductor_ext.codegen.common.arithmetic import ceil_pow2
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost

SHORT_FILTER = 8  # With up to this many taps, a kernel waits for memory and not for arithmetic.
_MEDIUM_FILTER = 12  # Up to this many products for each output, a thread needs few registers for its inputs.
_LONG_FILTER = 16  # With more taps, only the longest runs share enough of their inputs.
LONG_RUN, _LONGEST_RUN = 16, 32
_SHORT_RUN = 4
_FEWEST_LONGEST_RUNS = 16  # In a row with fewer of the longest runs, the last one wastes more than they save.
SHARING_CHANNELS = 8  # From this many outputs in a group, a tile of them loads their common inputs once.
_SHORTEST_SHIFTED_ROW = 64  # In a shorter row, the vectors at its ends waste too much.
_THREADS = 128
# A kernel that transposes its result does so in square tiles with this side, or in tiles of that area and this length.
_TRANSPOSED_TILE, _LONG_TRANSPOSED_TILE = 64, 256

# These bound the straight-line code of a thread. Triton's build time grows with loads and stores times operations.
UNROLLED_TAPS = 32
_SHORTEST_BLOCK = 6  # In a loop over fewer taps at a time, a run shares too few inputs.
_MOST_INPUTS = 96
_MOST_GRADIENT_PRODUCTS = 512

# The weight gradient aims at this many programs for each multiprocessor, with a short filter and with a long one.
_PROGRAMS_IF_SHORT, _PROGRAMS_IF_LONG = 32, 64
_FEWEST_GRADIENT_STEPS = 8  # A program that takes fewer steps spends too much of its time storing its sums.

# The sides of a tile of the matrix product lie between these sizes. Matrix instructions take none that is smaller.
MATRIX_SIDE, _LARGEST_MATRIX_SIDE = 16, 128
_MOST_MATRIX_TERMS = 32  # One step of the matrix product sums over at most this many terms.


@dataclass(frozen=True)
class ConvShape:
    filter: Filter
    batch: int
    channels: int  # The channels and the length are those of the output.
    length: int
    reads_channels_last: bool
    writes_channels_last: bool
    aligned: int  # This power of two divides the length and the start of every input row.
    output_aligned: int  # This power of two divides the length of every output row.
    can_shift: bool  # It is true if a kernel may load the whole aligned vectors in which a row starts and ends.
    itemsize: int
    multiprocessors: int


@dataclass(frozen=True)
class ConvPlan:
    """A tile has ``items`` runs along its first axis, and ``channels`` or the ``chunk`` of a load along the other."""

    items: int
    run: int = 1  # A run has this many outputs.
    channels: int = 1
    chunk: int = 1  # One load takes this many neighbouring inputs.
    warps: int = _THREADS // WARP
    is_shifted: bool = False  # If it is true, the runs of each row start at the aligned address before the row.
    parts: int = 1  # This many programs share the sum of each weight's gradient.
    taps: int = UNROLLED_TAPS  # This many taps are unrolled. A longer filter loops over blocks of this size.

    def blocks(self, conv: Filter) -> list[int]:
        """Returns the number of taps in the loop's body, if there is a loop, and the number left after it."""
        return [conv.taps] if conv.taps <= self.taps else list(filter(None, [self.taps, conv.taps % self.taps]))

    def loads(self, conv: Filter) -> int:
        """Returns about how many loads of the input the kernel's source holds for each input channel."""
        outputs = range(self.run)
        return sum(
            len({conv.position(output, tap) // self.chunk for output in outputs for tap in range(taps)})
            for taps in self.blocks(conv)
        )

    def cost(self, conv: Filter, read: BuildCost = ACCESS) -> BuildCost:
        """Returns the build cost of the forward kernel, if each load of the input costs ``read``."""
        tap = ACCESS + BuildCost(0, self.run)
        loads = (read + BuildCost(0, self.chunk - 1)) * self.loads(conv)
        return (tap * sum(self.blocks(conv)) + loads) * conv.group_inputs

    def is_bound_by_arithmetic(self, conv: Filter) -> bool:
        return conv.taps > _LONG_FILTER and self.chunk > 1 and not self.is_shifted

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
    """Returns the fastest plan that builds quickly. With a large stride or dilation, that plan has shorter runs."""
    is_unaligned = shape.aligned * shape.itemsize < VECTOR_BYTES and shape.length >= _SHORTEST_SHIFTED_ROW
    if shape.can_shift and is_unaligned and (shifted := _shifted(shape)).has_few_inputs(shape.filter):
        return shifted
    for plan in _with_shorter_runs(_fastest(shape)):
        for taps in range(UNROLLED_TAPS, _SHORTEST_BLOCK - 1, -1):
            blocked = replace(plan, taps=taps)
            if sum(blocked.blocks(shape.filter)) <= UNROLLED_TAPS and blocked.has_few_inputs(shape.filter):
                return blocked
    return blocked  # This last plan loads each term once, and a filter with many inputs has few terms.


def _with_shorter_runs(plan: ConvPlan) -> Iterator[ConvPlan]:
    yield plan
    while plan.run > 1:
        yield (plan := plan.with_half_the_run())


def _fastest(shape: ConvShape) -> ConvPlan:
    if shape.writes_channels_last:
        return _across_channels(shape)
    if shape.reads_channels_last and shape.filter.group_outputs == 1:
        return _transposing(shape)
    return _sharing_inputs(shape) if shape.filter.group_outputs >= SHARING_CHANNELS else _along_rows(shape)


def _across_channels(shape: ConvShape) -> ConvPlan:
    """A thread takes one channel and a long run if the filter is long, and else a vector of channels."""
    length, channels = ceil_pow2(shape.length), ceil_pow2(shape.channels)
    if shape.filter.taps > SHORT_FILTER:
        threads = min(channels, _THREADS)
        return ConvPlan(items=1, run=min(length, _LONGEST_RUN), channels=threads, warps=max(threads // WARP, 1))
    run, vector = min(length, _SHORT_RUN), VECTOR_BYTES // shape.itemsize
    return ConvPlan(items=min(_THREADS // WARP, length // run), run=run, channels=min(channels, WARP * vector))


def _transposing(shape: ConvShape) -> ConvPlan:
    """Reads channels last and writes rows. Runs do not pay on short rows.

    Rows that are not aligned get a long and narrow tile, so that few of their sectors are written by two programs.
    """
    length, channels, taps = ceil_pow2(shape.length), ceil_pow2(shape.channels), shape.filter.taps
    if length < _TRANSPOSED_TILE:
        return ConvPlan(items=length, channels=min(channels, _TRANSPOSED_TILE))
    if taps > _LONG_FILTER:
        return ConvPlan(items=_THREADS // WARP, run=_LONGEST_RUN, channels=min(channels, WARP))
    has_long_rows = shape.length >= 2 * _LONG_TRANSPOSED_TILE
    is_ragged = shape.output_aligned == 1 or (has_long_rows and shape.output_aligned * shape.itemsize < VECTOR_BYTES)
    positions = min(length, _LONG_TRANSPOSED_TILE if is_ragged else _TRANSPOSED_TILE)
    run = LONG_RUN // 2 if taps <= SHORT_FILTER else LONG_RUN
    return ConvPlan(items=positions // run, run=run, channels=min(channels, _TRANSPOSED_TILE**2 // positions))


def _sharing_inputs(shape: ConvShape) -> ConvPlan:
    """Each thread loads every weight of the tile, so the tile has one warp, and several positions for each thread.

    With more than two positions, the inputs and sums of most filters no longer fit a thread's registers.
    """
    conv, wide = shape.filter, 2 * SHARING_CHANNELS
    would_span_groups = shape.channels > conv.group_outputs and conv.group_outputs % wide
    channels = min(ceil_pow2(shape.channels), SHARING_CHANNELS if would_span_groups else wide)
    is_short_stem = conv.group_inputs == 1 and conv.stride > 1 and conv.taps <= _MEDIUM_FILTER
    positions_per_thread = 8 if is_short_stem else 2
    return ConvPlan(items=min(ceil_pow2(shape.length), positions_per_thread * WARP), channels=channels, warps=1)


def _shifted(shape: ConvShape) -> ConvPlan:
    """Each input takes a test and a selection, so the runs are as long as it takes to share those among outputs."""
    vector, conv = VECTOR_BYTES // shape.itemsize, shape.filter
    if conv.taps > _LONG_FILTER:
        return ConvPlan(items=WARP, run=_LONGEST_RUN // conv.stride, chunk=vector, warps=1, is_shifted=True)
    run = LONG_RUN if conv.taps > _MEDIUM_FILTER and conv.stride > 1 else vector
    return ConvPlan(items=_THREADS, run=run, chunk=vector, is_shifted=True)


def _along_rows(shape: ConvShape) -> ConvPlan:
    """A thread computes a run from vector loads, as far as the alignment of the rows allows."""
    vector, taps, length = VECTOR_BYTES // shape.itemsize, shape.filter.taps, ceil_pow2(shape.length)
    if taps > SHORT_FILTER and length >= 2 * LONG_RUN:
        gains_from_longest = taps > _LONG_FILTER and shape.itemsize == 2 and shape.filter.stride == 1
        if shape.aligned >= vector and gains_from_longest and shape.length >= _FEWEST_LONGEST_RUNS * _LONGEST_RUN:
            return ConvPlan(items=WARP, run=_LONGEST_RUN, chunk=vector, warps=1)
        if shape.aligned >= vector > 2:
            return ConvPlan(items=_THREADS, run=LONG_RUN, chunk=vector)
        if taps <= _MEDIUM_FILTER:
            return ConvPlan(items=_THREADS, run=LONG_RUN // 2, chunk=LONG_RUN // 2)
        return ConvPlan(items=WARP, run=LONG_RUN, chunk=LONG_RUN, warps=1)
    if shape.aligned >= vector and length >= vector:
        return ConvPlan(items=_THREADS, run=vector, chunk=vector)
    if shape.output_aligned >= _SHORT_RUN:
        return ConvPlan(items=_THREADS, run=_SHORT_RUN, chunk=_SHORT_RUN)
    # Nothing is aligned, so each thread computes eight separate outputs: up to four in a row, and the rest in others.
    items = min(length, 4 * _THREADS)
    return ConvPlan(items=items, channels=min(ceil_pow2(shape.channels), 8 * _THREADS // items))


def plan_weight_gradient(shape: ConvShape) -> ConvPlan:
    """Each element of the tile keeps one sum for every tap, so a thread takes only one or two of those elements."""
    # The kernel's sources have a channel for each input of a group, and it has no loop over the taps.
    single, vector = replace(shape.filter, group_inputs=1), VECTOR_BYTES // shape.itemsize
    if shape.reads_channels_last:
        run, channels = min(LONG_RUN, ceil_pow2(shape.length)), min(ceil_pow2(shape.channels), 2 * WARP)
        longest = ConvPlan(items=1, run=run, channels=channels, warps=1, taps=single.taps)
    else:
        items = min(ceil_pow2(math.ceil(shape.length / vector)), WARP)
        longest = ConvPlan(items=items, run=vector, chunk=vector, warps=1, taps=single.taps)
    plans = list(_with_shorter_runs(longest))
    short = (each for each in plans if each.has_few_inputs(single) and each.run * each.taps <= _MOST_GRADIENT_PRODUCTS)
    plan = next(short, plans[-1])
    steps = shape.batch * math.ceil(shape.length / (plan.items * plan.run))
    programs = (_PROGRAMS_IF_SHORT if single.taps <= SHORT_FILTER else _PROGRAMS_IF_LONG) * shape.multiprocessors
    wanted = math.ceil(programs / math.ceil(shape.channels / plan.channels))
    return replace(plan, parts=max(min(wanted, steps // _FEWEST_GRADIENT_STEPS), 1))


def plan_gemm(shape: ConvShape) -> GemmPlan:
    """Takes the largest tile that the convolution fills. Many channels halve its positions, to spare registers."""

    def side(size: int, most: int) -> int:
        return min(max(ceil_pow2(size), MATRIX_SIDE), most)

    channels = side(shape.filter.group_outputs, _LARGEST_MATRIX_SIDE)
    positions = side(shape.length, _LARGEST_MATRIX_SIDE // (2 if 2 * channels >= _LARGEST_MATRIX_SIDE else 1))
    return GemmPlan(channels, positions, side(shape.filter.terms, _MOST_MATRIX_TERMS), _THREADS // WARP, stages=3)
