"""The forward pooling kernels.

A tile holds ``block`` windows by ``lanes`` neighbouring elements of a row. Each lane reduces its share of the window on
its own, and the lanes are combined once, at the end. The bounds of a window are computed once, not per element.
"""

import abc
import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product, triton_type

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import ceil_div, hint, unravel
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.plan import PoolPlan, split_axis
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of
from inductor_ext.codegen.triton.tile.loads import Padding


@dataclass(frozen=True)
class _Walk:
    """How the lanes step along one axis of their window."""

    axis: Axis
    stride: int  # This is the number of lanes along the axis.
    unroll: int
    extent: sympy.Expr  # This is the longest distance that the lanes have to cover.
    safe: int  # Up to this distance, every lane is inside its window, whichever window that is.

    @property
    def span(self) -> int:
        return self.stride * self.unroll

    @property
    def loops(self) -> bool:
        return not (self.extent.is_number and self.extent <= self.span)


@dataclass(frozen=True)
class _Cursor:
    """The current position of the lanes on one axis."""

    walk: _Walk
    position: sympy.Symbol  # This is the position in the input.
    depth: str  # This is the distance from the start of the window.
    room: str | None  # If the bins are uneven, this is what is left of ``Axis.reach`` from here on.
    width: sympy.Expr  # This is the size of the window along the axis.

    def holds(self, k: TileKernel, step: int) -> str | None:
        """Returns the mask of the lanes that are inside their window ``step`` further on, or None if all are."""
        axis = self.walk.axis
        if step + self.walk.stride <= self.walk.safe:
            return None
        if self.room is None:  # In this form, Triton sees that each whole vector is either inside or outside.
            return k.condition("inside", f"{self.depth} < {k.text(axis.widest - step)}")
        return k.condition("inside", f"{k.text(step * axis.bins)} < {self.room}")

    def in_loop(self, k: TileKernel, loops: contextlib.ExitStack) -> "_Cursor":
        walk = self.walk
        offset = loops.enter_context(k.loop(0, walk.extent, walk.span))
        # The loop needs no masks if even the narrowest window holds all of its iterations.
        whole = walk.extent.is_number and ceil_div(walk.extent, walk.span) * walk.span <= walk.safe
        position = k.index("at", f"{self.position} + {offset}")
        room = self.room and k.let("room", f"{self.room} - {offset} * ({k.text(walk.axis.bins)})")
        moved = replace(walk, safe=walk.span if whole else 0)
        return _Cursor(moved, position, f"{self.depth} + {offset}", room, self.width)


@dataclass(frozen=True)
class Element:
    """The value that each lane has read at one step."""

    value: str
    padding: Padding
    distance: sympy.Expr  # This is its offset from the lane's first element, in the row-major order of the plane.
    depths: Sequence[str | None]  # These are its distances from the window's start, or None where they are not zero.

    def padded(self, k: TileKernel, padding: float) -> str:
        is_padded = padding == self.padding.value or not self.padding.inside
        return self.value if is_padded else k.let("padded", Padding(self.padding.inside, padding).applied(self.value))


class Pool(TileProgram):
    """The base of the pooling kernels. If the plan has several parts, the caller reduces the output's first axis."""

    identity = 0.0  # A lane reads this value outside its window.
    reads_window = False  # If it is true, the source's index is that of the element followed by that of the window.

    def __init__(
        self, source: ir.Pointwise, axes: Sequence[Axis], lane_axis: int, order: Sequence[int], plan: PoolPlan
    ) -> None:
        self.sources = [source]
        self.warps = plan.warps
        self.axes = axes
        self.plan = plan
        self.tile = f"[{plan.block}, {plan.lanes}]"
        self.accumulator = triton_type(compute_dtype(source.get_dtype()))
        self._batch = list(source.get_size()[: len(order) - len(axes)])
        self._work = [sympy.Integer(plan.parts), *self._batch, *(axis.bins for axis in axes)]
        self._order = [0, *(dim + 1 for dim in order)]
        self._plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])
        self._split_axis = split_axis(axes)
        self._walks = _walks(axes, lane_axis, plan)
        self.loops = any(walk.loops for walk in self._walks)

    @abc.abstractmethod
    def begin(self, k: TileKernel) -> None:
        """Sets up each lane's state."""

    @abc.abstractmethod
    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        """Adds the elements of one iteration, which are in row-major order, to each lane's state."""

    @abc.abstractmethod
    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        """Combines the lanes of each window into its results, and ignores those whose mask ``member`` is false."""

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self._work), self.plan.block)

    def large_indices(self) -> Sequence[sympy.Expr]:
        overshoot = [0 if walk.axis.is_even else walk.span * self.plan.parts * walk.axis.bins for walk in self._walks]
        elements = sympy_product([*self._batch, *(axis.size for axis in self.axes)])
        return [elements, *(axis.largest_product + extra for axis, extra in zip(self.axes, overshoot))]

    def write(self, k: TileKernel) -> None:
        plan, rank = self.plan, len(self.axes)
        window = k.index("window", f"program * {plan.block} + {k.arange(plan.block, 0, 2)}")
        live = k.below("live", window, sympy_product(self._work), plan.block)
        part, *place = unravel(window, self._work, self._order)
        batch, bins = place[:-rank], place[-rank:]
        starts = [
            _start(k, walk, index, part if number == self._split_axis else 0)
            for number, (walk, index) in enumerate(zip(self._walks, bins))
        ]
        # Lanes that never move along their axis are masked once, after the reduction, and not at every step of it.
        member = all_of(*(cursor.holds(k, 0) for cursor in starts if _stands_still(cursor.walk)))
        origin = sympy_dot([cursor.position for cursor in starts], self._plane_strides)

        self.begin(k)
        # The loops are outermost and the unrolled steps innermost, so that many loads are in flight together.
        with contextlib.ExitStack() as loops:
            cursors = [cursor.in_loop(k, loops) if cursor.walk.loops else cursor for cursor in starts]
            elements = []
            for steps in itertools.product(*(range(0, walk.span, walk.stride) for walk in self._walks)):
                insides = [cursor.holds(k, step) for cursor, step in zip(cursors, steps)]
                masks = {cursor.position: all_of(live, inside) for cursor, inside in zip(cursors, insides)}
                position = [cursor.position + step for cursor, step in zip(cursors, steps)]
                index = [*batch, *position, *(bins if self.reads_window else ())]
                moving = [inside for inside, walk in zip(insides, self._walks) if not _stands_still(walk)]
                padding = Padding(all_of(*moving), self.identity)
                value = k.read(self.sources[0], index, {window: live, **masks}, padding)
                distance = sympy.expand(sympy_dot(position, self._plane_strides) - origin)
                depths = [None if step else cursor.depth for cursor, step in zip(cursors, steps)]
                elements.append(Element(value, padding, distance, depths))
            self.accumulate(k, elements)

        results = self.finish(k, member, origin, sympy_product([cursor.width for cursor in starts]))
        k.store_tile(k.offset([part, *place] if plan.parts > 1 else place), results, live)


def _walks(axes: Sequence[Axis], lane_axis: int, plan: PoolPlan) -> list[_Walk]:
    """Shares the plan's unrolled steps among the axes, innermost first, and makes a loop's iterations equally long."""
    walks, budget = [], plan.unroll
    for number, axis in reversed(list(enumerate(axes))):
        lanes = plan.lanes if number == lane_axis else 1
        parts = plan.parts if number == split_axis(axes) else 1
        steps = max(math.ceil(hint(axis.exactly_widest) / (lanes * parts)), 1)
        unroll = math.ceil(steps / math.ceil(steps / max(budget, 1)))
        budget //= steps
        if parts == 1:
            walks.append(_Walk(axis, lanes, unroll, axis.exactly_widest, axis.narrowest))
        else:
            walks.append(_Walk(axis, lanes, unroll, ceil_div(axis.widest, parts * lanes * unroll) * lanes * unroll, 0))
    return walks[::-1]


def _stands_still(walk: _Walk) -> bool:
    return walk.unroll == 1 and not walk.loops and walk.safe > 0


def _start(k: TileKernel, walk: _Walk, index: sympy.Expr, part: sympy.Expr | int) -> _Cursor:
    axis = walk.axis
    index = k.opaque("bin", index) if axis.step is None else index
    depth = k.let("depth", k.arange(walk.stride, 1, 2) + (f" + {k.text(part * walk.extent)}" if part else ""))
    position = k.index("first", f"{k.text(axis.start(index))} + {depth}")
    if axis.is_uniform:
        return _Cursor(walk, position, depth, None, axis.widest)
    reach = k.opaque("reach", axis.reach(index))
    room = k.let("room", f"{reach} - {depth} * ({k.text(axis.bins)})")
    return _Cursor(walk, position, depth, room, ceil_div(reach, axis.bins))


class AvgPool(Pool):
    name = "adaptive_avg_pool"

    def begin(self, k: TileKernel) -> None:
        k.line(f"total = tl.zeros({self.tile}, {self.accumulator})")

    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        for element in elements:
            k.line(f"total += {element.padded(k, self.identity)}")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        total = Padding(member, self.identity).applied("total")
        return [k.let("mean", f"tl.sum({total}, 1, keep_dims=True) / ({k.text(area)})")]


class ShareSum(AvgPool):
    """Computes the gradient of a pool that enlarges. Each of its windows lists the bins that cover one element."""

    name = "adaptive pool gradient"
    reads_window = True

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        return super().finish(k, member, origin, sympy.S.One)


class MaxPool(Pool):
    name = "adaptive_max_pool"
    identity = -math.inf
    helpers = "\n@triton.jit\ndef larger_or_nan(a, b):\n    return tl.maximum(a, b, tl.PropagateNan.ALL)\n"

    def begin(self, k: TileKernel) -> None:
        k.line(f'best = tl.full({self.tile}, float("-inf"), {self.accumulator})')

    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        for element in elements:
            k.line(f"best = tl.maximum(best, {element.padded(k, self.identity)}, tl.PropagateNan.ALL)")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        best = Padding(member, self.identity).applied("best")
        return [k.let("top", f"tl.reduce({best}, 1, larger_or_nan, keep_dims=True)")]


class MaxPoolWithIndices(MaxPool):
    name = "adaptive_max_pool with indices"
    helpers = ""

    def begin(self, k: TileKernel) -> None:
        if self.loops:
            super().begin(k)
            k.line(f"found = tl.zeros({self.tile}, {k.index_dtype})")

    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        """Finds the winner of this iteration first, because the iterations do not come in row-major order."""
        first, *others = elements
        leader, at = ("leader", "leader_at") if self.loops else ("best", "found")
        k.line(f"{leader} = {k.broadcast(first.padded(k, self.identity), [self.plan.block, self.plan.lanes])}")
        k.line(f"{at} = tl.zeros({self.tile}, {k.index_dtype})")
        for element in others:
            value = element.padded(k, self.identity)
            better = k.let("better", f"({value} > {leader}) | ({value} != {value})")
            k.line(f"{leader} = tl.where({better}, {value}, {leader})")
            k.line(f"{at} = tl.where({better}, {k.text(element.distance - first.distance)}, {at})")
        if self.loops:
            k.line(f"leader_at += {k.text(first.distance)}")
            later = k.let("later", "(leader > best) | (leader != leader)")
            earlier = k.let("earlier", "(leader >= best) | ((leader != leader) & (best == best))")
            better = k.let("better", f"tl.where(leader_at > found, {later}, {earlier})")
            k.line(f"best = tl.where({better}, leader, best)")
            k.line(f"found = tl.where({better}, leader_at, found)")

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        # One integer maximum picks the last NaN (rank >= 0), or else the first of the largest (rank < 0).
        lowest = 1 - (1 << (63 if k.index_dtype == "tl.int64" else 31))
        k.line(f"found += {k.text(origin)}")
        k.line(f"top = tl.max({Padding(member, self.identity).applied('best')}, 1, keep_dims=True)")
        k.line(f"rank = tl.where(best != best, found, tl.where(best == top, -1 - found, {lowest}))")
        k.line(f"rank = tl.max({Padding(member, lowest).applied('rank')}, 1, keep_dims=True)")
        return ['tl.where(rank < 0, top, float("nan"))', "tl.where(rank < 0, -1 - rank, rank)"]
