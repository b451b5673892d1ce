"""Chooses the patch of each thread of a depthwise kernel, by estimating the time of each candidate."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import WARP
from inductor_ext.codegen.common.windows.sliding import Covering, Sliding
from inductor_ext.codegen.triton.depthwise.cost import Costs, Work, work_of
from inductor_ext.codegen.triton.depthwise.shape import DepthwisePlan, DepthwiseShape
from inductor_ext.codegen.triton.depthwise.stretch import Stretch, filter_of
from inductor_ext.codegen.triton.window.cost import Estimate

Candidates = Iterator[tuple[DepthwisePlan, Estimate]]
# It returns the fastest plan for a kernel, with its time in microseconds.
Planner = Callable[[DepthwiseShape], tuple[DepthwisePlan, float]]

MOST_OUTPUTS = 64  # A thread computes at most this many outputs, in all of its lanes.
# These bound the multiply-adds and loaded values of a kernel, and its lines of loads. Triton then needs a few seconds.
_MOST_OPERATIONS, _MOST_LINES = 2000, 36
_MOST_REGISTERS = 200
_SMALL_FILTER = 9  # A kernel with up to this many taps reads its weights where they are, and so is one launch.
_MOST_WITHOUT_LOOP = 27  # A filter with up to this many taps is fastest if they are all written out.
_TRANSPOSING = 2.0  # A kernel that transposes the weights takes this many microseconds.
# A weight gradient gives each multiprocessor this many programs, which all fit at once with 128 registers a thread.
_RESIDENT_WARPS = 16
_MOST_IDLE_CHANNELS = 0.15  # Its programs may leave this share of their columns without a channel.


def plan_filter(shape: DepthwiseShape) -> tuple[DepthwisePlan, float]:
    return _fastest(shape, _filter_candidates(shape))


def plan_weight_gradient(shape: DepthwiseShape) -> tuple[DepthwisePlan, float]:
    return _fastest(shape, _weight_gradient_candidates(shape))


def _fastest(shape: DepthwiseShape, candidates: Candidates) -> tuple[DepthwisePlan, float]:
    """Takes the fastest plan that keeps the limits. If there is none, it takes the one that passes them least."""

    def rank(candidate: tuple[DepthwisePlan, Estimate]) -> tuple[float, float]:
        plan, estimate = candidate
        build = estimate.build.operations / _MOST_OPERATIONS, estimate.build.accesses / _MOST_LINES
        excess = max(estimate.registers / _MOST_REGISTERS, *build, 1)
        return excess, estimate.microseconds(shape.multiprocessors) + _TRANSPOSING * plan.transposes_weights

    best = min(candidates, key=rank)
    return best[0], rank(best)[1]


def _filter_candidates(shape: DepthwiseShape) -> Candidates:
    for patch, work in _patches(shape):
        columns = shape.channels // patch.lanes if shape.channels_last else 1
        for transposes in {False, shape.channels_last and shape.taps > _SMALL_FILTER}:
            plan = replace(patch, columns=columns, transposes_weights=transposes)
            yield plan, Costs(shape, plan, work).of_filter()


def _weight_gradient_candidates(shape: DepthwiseShape) -> Candidates:
    """Yields the plans of a weight gradient. A program is one warp, because Triton is slow to sum over several."""
    for patch, work in _patches(shape):
        plan = replace(patch, columns=_columns(shape.channels // patch.lanes) if shape.channels_last else 1, warps=1)
        costs = Costs(shape, plan, work)
        programs, steps = costs.of_weight_gradient(1).threads // WARP, math.ceil(costs.patches * plan.columns / WARP)
        parts = max(min(shape.multiprocessors * _RESIDENT_WARPS // programs, steps), 1)
        yield replace(plan, parts=parts), costs.of_weight_gradient(parts)


def _columns(vectors: int) -> int:
    """Returns the most threads of a warp that can lie along ``vectors`` of channels without leaving many idle."""
    columns = WARP
    while -vectors % columns > _MOST_IDLE_CHANNELS * vectors:
        columns //= 2
    return columns


def _patches(shape: DepthwiseShape) -> Iterator[tuple[DepthwisePlan, Sequence[Work]]]:
    """Yields the part of a plan that both kernels share, with the work that it gives a thread along each axis."""
    work, vector = functools.cache(functools.partial(work_of, shape)), math.gcd(shape.aligned, shape.widest_vector)
    most_lanes = math.gcd(vector, shape.channels) if shape.channels_last else 1
    choices = [_stretches(window, shape.taps > _MOST_WITHOUT_LOOP) for window in shape.windows]
    for stretches in itertools.product(*choices):
        patch, spacing = zip(*((each.length, each.spacing) for each in stretches))
        if math.prod(patch) > MOST_OUTPUTS:
            continue
        *outer, inner = stretches
        chunk = 1 if shape.channels_last else _chunk(inner, vector)
        works = [*(work(each, 1) for each in outer), work(inner, chunk)]
        looped = tuple(axis for axis, each in enumerate(stretches) if each.is_looped)
        for lanes in (1, 2, 4):
            if lanes <= most_lanes and math.prod(patch) * lanes <= MOST_OUTPUTS:
                yield DepthwisePlan(patch, spacing, looped, lanes, chunk=chunk), works


def _chunk(inner: Stretch, vector: int) -> int:
    """Returns the longest vector at which the inputs of every stretch start."""
    if inner.is_looped or inner.spacing > 1:
        return 1
    return math.gcd(vector, 0 if inner.items == 1 else int(inner.origin(inner.length)))


def _stretches(window: Sliding | Covering, may_loop: bool) -> list[Stretch]:
    """Offers powers of two, the lengths that cut the axis into a few equal stretches, and short ones with a loop."""
    conv, period, stretches = filter_of(window), window.period.outputs, []
    for spacing in {1, conv.dilation if conv.stride == 1 and conv.taps > 1 else 1}:
        periods = max(math.ceil(hint(window.bins) / (period * spacing)), 1)
        counts = {min(count, periods) for count in (1, 2, 4, 8, 16, 32)} | {1}
        if window.bins.is_number:
            counts |= {math.ceil(periods / math.ceil(periods / count)) for count in counts}
        stretches += [Stretch(window, count * period, spacing) for count in sorted(counts)]
    if may_loop and conv.taps >= 2 * period:
        stretches += [Stretch(window, count * period, is_looped=True) for count in (1, 2, 4)]
    return stretches
