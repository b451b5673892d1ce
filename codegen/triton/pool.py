"""The forward pooling kernels.

A tile holds ``block`` windows by ``lanes`` neighbouring elements of a row. Each lane folds its share of the window on
its own, and the lanes are combined once, at the end. Bins are worked out once per window, not once per element.
"""

import abc
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product, triton_type
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._bins import Axis, ceil_div
from inductor_ext.codegen.triton.pool_plan import PoolPlan
from inductor_ext.codegen.triton.target import ceil_pow2, hint
from inductor_ext.codegen.triton.tile_kernel import TileKernel, TileProgram, all_of, compute_dtype, unravel

_NEG_INF = 'float("-inf")'


@dataclass(frozen=True)
class _Walk:
    """The path of the lanes along one axis of their window."""

    origin: sympy.Symbol  # where each lane starts
    stride: int = 1
    extent: sympy.Expr = sympy.S.One  # the longest distance to cover
    lane: str = "0"  # how far ``origin`` lies into the window
    width: str = "1"
    safe: int = 1  # the distance up to which every lane of every window is inside
    mask: str | None = None  # guards the loads of lanes that are dropped only after the fold
    unroll: int = 1

    def holds(self, step: int) -> str:
        # In this form Triton can see that whole vectors are inside or outside.
        return f"{self.lane} < {self.width}" + (f" - {step}" if step else "")

    @property
    def span(self) -> int:
        return self.stride * self.unroll

    @property
    def loops(self) -> bool:
        return not (self.extent.is_number and self.extent <= self.span)


class Pool(TileProgram):
    """With ``plan.parts > 1`` the output has a further, leading dimension, which the caller must reduce."""

    def __init__(
        self, source: ir.Pointwise, axes: Sequence[Axis], lane_axis: int, order: Sequence[int], plan: PoolPlan
    ) -> None:
        self.sources = [source]
        self.warps = plan.warps
        self.axes = axes
        self.plan = plan
        self._lane_axis = lane_axis
        self._order = [0, *(dim + 1 for dim in order)]
        self._batch = list(source.get_size()[: -len(axes)])
        self._split_axis = next((number for number, axis in enumerate(axes) if axis.widest != 1), 0)
        self._plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])
        self.tile = f"[{plan.block}, 1, {plan.lanes}]"
        self.accumulator = triton_type(compute_dtype(source.get_dtype()))

    @abc.abstractmethod
    def begin(self, k: TileKernel) -> None:
        """Sets up each lane's state."""

    @abc.abstractmethod
    def fold(self, k: TileKernel, value: str, inside: str | None, distance: sympy.Expr, in_order: bool) -> None:
        """Adds an element that lies ``distance`` after the lane's first, counted row-major in the plane.

        ``in_order`` says that the distances of a lane's elements rise.
        """

    @abc.abstractmethod
    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        """Combines the lanes that are ``member`` of a window into its results."""

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self._work()), self.plan.block)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [axis.largest_product for axis in self.axes]

    def write(self, k: TileKernel) -> None:
        plan, rank = self.plan, len(self.axes)
        item = k.index("window", f"program * {plan.block} + {k.arange(plan.block, 0, 3)}")
        live = k.below("live", item, sympy_product(self._work()), plan.block)
        part, *place = unravel(item, self._work(), self._order)
        batch, bins = place[:-rank], place[-rank:]

        walks, widths, member, exists = [], [], None, None
        for number, axis in enumerate(self.axes):
            if number == self._lane_axis and (plan.group > 1 or plan.vector > 1):
                walk, bins[number], member, exists = self._shared_row(k, bins[number])
                widths.append(axis.width(bins[number]))
            else:
                width = axis.width(bins[number])
                widths.append(width if width == axis.widest else k.index("width", width))
                walk = self._walk(k, number, axis.start(bins[number]), widths[-1], part)
                if walk.extent.is_number and walk.extent <= walk.stride and 0 < walk.safe < walk.stride:
                    member = k.let("member", walk.holds(0))
                    walk = _Walk(walk.origin, mask=member)
            walks.append(walk)

        self.begin(k)
        self._traverse(k, _with_unrolling(walks, plan.unroll), batch, item, live)
        origin = sympy_dot([walk.origin for walk in walks], self._plane_strides)
        results = self.finish(k, member, origin, sympy_product(widths))
        k.store_tile(k.offset([part] * (plan.parts > 1) + batch + bins), results, live, exists)

    def _work(self) -> list[sympy.Expr]:
        bins = [axis.bins for axis in self.axes]
        bins[self._lane_axis] = ceil_div(bins[self._lane_axis], self.plan.group)
        return [sympy.Integer(self.plan.parts), *self._batch, *bins]

    def _walk(self, k: TileKernel, number: int, start: sympy.Expr, width: sympy.Expr, part: sympy.Expr) -> _Walk:
        axis = self.axes[number]
        lanes = self.plan.lanes if number == self._lane_axis else 1
        extent, safe, room = axis.widest, axis.narrowest, k.text(width)
        if self.plan.parts > 1 and number == self._split_axis:
            extent = ceil_div(axis.widest, self.plan.parts * lanes) * lanes
            start, safe = start + part * extent, 0
            room = k.let("room", f"tl.minimum({k.text(width - part * extent)}, {k.text(extent)})")
        lane = k.let("lane", k.arange(lanes, 2, 3))
        origin = k.index("first", f"{k.text(start)} + {lane}")
        return _Walk(origin, lanes, extent, lane, room, safe)

    def _shared_row(self, k: TileKernel, group: sympy.Expr) -> tuple[_Walk, sympy.Expr, str, str | None]:
        """One load spans the row of a whole group of windows, which pick their lanes after the fold."""
        plan, axis = self.plan, self.axes[self._lane_axis]
        start = FloorDiv(axis.start(group * plan.group), plan.vector) * plan.vector
        stop = ceil_div(axis.end((group + 1) * plan.group - 1), plan.vector) * plan.vector
        column = k.index("first", f"{k.text(start)} + {k.arange(plan.lanes, 2, 3)}")
        wanted = k.let("wanted", f"({column} < {k.text(stop)}) & ({column} < {k.text(axis.size)})")
        slot = k.index("place", k.arange(ceil_pow2(plan.group), 1, 3))
        index = group * plan.group + slot
        member = k.let("member", f"({column} >= {k.text(axis.start(index))}) & ({column} < {k.text(axis.end(index))})")
        exists = k.let("exists", f"({slot} < {plan.group}) & ({k.text(index)} < {k.text(axis.bins)})")
        return _Walk(column, mask=wanted), index, member, exists

    def _traverse(
        self, k: TileKernel, walks: Sequence[_Walk], batch: Sequence[sympy.Expr], item: sympy.Symbol, live: str | None
    ) -> None:
        """All loops come first and the unrolled steps last, so that many loads are in flight together."""
        in_order = not any(outer.unroll > 1 and inner.loops for outer, inner in itertools.combinations(walks, 2))
        origins = [walk.origin for walk in walks]
        with contextlib.ExitStack() as loops:
            walks = [_inside_loop(k, walk, loops) if walk.loops else walk for walk in walks]
            for steps in itertools.product(*(range(0, walk.span, walk.stride) for walk in walks)):
                insides = [
                    None if step + walk.stride <= walk.safe else k.condition("inside", walk.holds(step))
                    for walk, step in zip(walks, steps)
                ]
                masks = {walk.origin: all_of(live, walk.mask, inside) for walk, inside in zip(walks, insides)}
                position = [walk.origin + step for walk, step in zip(walks, steps)]
                value = k.read(self.sources[0], [*batch, *position], {item: live, **masks})
                distance = sympy_dot([at - origin for at, origin in zip(position, origins)], self._plane_strides)
                self.fold(k, value, all_of(*insides), distance, in_order)


def _with_unrolling(walks: Sequence[_Walk], budget: int) -> list[_Walk]:
    """Shares out the steps per loop iteration. Inner axes are served first, and iterations are made equal."""
    unrolled = []
    for walk in reversed(walks):
        steps = max(hint(ceil_div(walk.extent, walk.stride)), 1)
        iterations = -(-steps // max(budget, 1))
        unrolled.append(replace(walk, unroll=-(-steps // iterations)))
        budget //= steps
    return unrolled[::-1]


def _inside_loop(k: TileKernel, walk: _Walk, loops: contextlib.ExitStack) -> _Walk:
    offset = loops.enter_context(k.loop(0, walk.extent, walk.span))
    # Every iteration is whole if even the narrowest window holds them all.
    whole = walk.extent.is_number and ceil_div(walk.extent, walk.span) * walk.span <= walk.safe
    origin = k.index("at", f"{walk.origin} + {offset}")
    return replace(walk, origin=origin, width=f"{walk.width} - {offset}", safe=walk.span if whole else 0)


def _masked(mask: str | None, value: str, other: str) -> str:
    return f"tl.where({mask}, {value}, {other})" if mask else value


class AvgPool(Pool):
    name = "adaptive_avg_pool"

    def begin(self, k: TileKernel) -> None:
        k.line(f"total = tl.zeros({self.tile}, {self.accumulator})")

    def fold(self, k: TileKernel, value: str, inside: str | None, distance: sympy.Expr, in_order: bool) -> None:
        k.line(f"total = {_masked(inside, f'total + {value}', 'total')}")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        return [k.let("mean", f"tl.sum({_masked(member, 'total', '0.0')}, 2, keep_dims=True) / ({k.text(area)})")]


class MaxPool(Pool):
    name = "adaptive_max_pool"
    helpers = "\n@triton.jit\ndef larger_or_nan(a, b):\n    return tl.maximum(a, b, tl.PropagateNan.ALL)\n"

    def begin(self, k: TileKernel) -> None:
        k.line(f"best = tl.full({self.tile}, {_NEG_INF}, {self.accumulator})")

    def fold(self, k: TileKernel, value: str, inside: str | None, distance: sympy.Expr, in_order: bool) -> None:
        larger = f"tl.maximum(best, {value}, tl.PropagateNan.ALL)"
        k.line(f"best = {_masked(inside, larger, 'best')}")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        return [k.let("top", f"tl.reduce({_masked(member, 'best', _NEG_INF)}, 2, larger_or_nan, keep_dims=True)")]


class MaxPoolWithIndices(MaxPool):
    name = "adaptive_max_pool with indices"
    helpers = ""

    def begin(self, k: TileKernel) -> None:
        super().begin(k)
        k.line(f"found = tl.zeros({self.tile}, {k.index_dtype})")

    def fold(self, k: TileKernel, value: str, inside: str | None, distance: sympy.Expr, in_order: bool) -> None:
        wins = f"({value} > best) | ({value} != {value})"
        if not in_order:
            wins_from_earlier = f"({value} >= best) | (({value} != {value}) & (best == best))"
            wins = f"tl.where({k.text(distance)} > found, {wins}, {wins_from_earlier})"
        better = k.let("better", f"({wins}) & {inside}" if inside else wins)
        k.line(f"best = tl.where({better}, {value}, best)")
        k.line(f"found = tl.where({better}, {k.text(distance)}, found)")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        # One integer maximum picks the last NaN (rank >= 0), or else the first of the largest (rank < 0).
        lowest = 1 - (1 << (63 if k.index_dtype == "tl.int64" else 31))
        k.line(f"found += {k.text(origin)}")
        k.line(f"top = tl.max({_masked(member, 'best', _NEG_INF)}, 2, keep_dims=True)")
        k.line(f"rank = tl.where(best != best, found, tl.where(best == top, -1 - found, {lowest}))")
        k.line(f"rank = tl.max({_masked(member, 'rank', str(lowest))}, 2, keep_dims=True)")
        return ['tl.where(rank < 0, top, float("nan"))', "tl.where(rank < 0, -1 - rank, rank)"]
