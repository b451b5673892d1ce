"""Kernels that write a pooling gradient plane by plane. Both evaluate the portable gather, so neither has atomics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type

from inductor_ext._bins import Axis, ceil_div
from inductor_ext.codegen.triton.target import VECTOR_BYTES, hint
from inductor_ext.codegen.triton.tile_kernel import TileKernel, TileProgram, all_of, compute_dtype, unravel


@dataclass(frozen=True)
class BackwardPlan:
    block: int  # elements that a program stores at once
    planes: int  # planes, or runs of planes, per program
    warps: int


def plan_dense(planes: int, plane_size: int, itemsize: int) -> BackwardPlan:
    return BackwardPlan(1024, 8, 4)


def plan_sparse(planes: int, plane_size: int, itemsize: int) -> BackwardPlan:
    return BackwardPlan(1024, max(8192 // plane_size, 1), 4)


class _GradientProgram(TileProgram):
    def __init__(self, gradient: ir.Pointwise, axes: Sequence[Axis], plan: BackwardPlan) -> None:
        self.sources = [gradient]
        self.warps = plan.warps
        self.axes = axes
        self.plan = plan
        self.batch = gradient.get_size()[: -len(axes)]
        self.planes = sympy_product(self.batch)
        self.plane_size = sympy_product([axis.size for axis in axes])

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [axis.largest_product for axis in self.axes]

    def index_of(self, plane: sympy.Expr, position: sympy.Expr) -> list[sympy.Expr]:
        sizes = [axis.size for axis in self.axes]
        return unravel(plane, self.batch, range(len(self.batch))) + unravel(position, sizes, range(len(sizes)))


class DenseGradient(_GradientProgram):
    """Each lane keeps one position and steps through planes, so its bins are worked out once.

    Planes of an odd size are taken in runs that end on a vector boundary, which keeps the stores wide.
    """

    name = "adaptive pool gradient"

    def __init__(self, gradient: ir.Pointwise, axes: Sequence[Axis], plan: BackwardPlan, order: Sequence[int]) -> None:
        super().__init__(gradient, axes, plan)
        # With channels last, a "plane" is a whole image with all of its channels.
        first_pooled = min(order.index(dim) for dim in range(len(self.batch), len(order)))
        self._outer, self._inner = order[:first_pooled], order[first_pooled:]
        size = gradient.get_size()
        self.planes = sympy_product([size[dim] for dim in self._outer])
        self.plane_size = sympy_product([size[dim] for dim in self._inner])
        vector = VECTOR_BYTES // gradient.get_dtype().itemsize
        self._run = vector // math.gcd(vector, int(self.plane_size)) if self.plane_size.is_number else 1
        if hint(self.planes) < 4 * self._run:
            self._run = 1
        self._blocks = ceil_div(self._run * self.plane_size, plan.block)

    def programs(self) -> sympy.Expr:
        return self._blocks * ceil_div(self.planes, self._run * self.plan.planes)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), (self.planes + self._run * self.plan.planes) * self.plane_size]

    def write(self, k: TileKernel) -> None:
        plan, size = self.plan, self.sources[0].get_size()
        run_size, per_program = self._run * self.plane_size, self._run * plan.planes
        k.line(f"block = program % ({k.text(self._blocks)})")
        k.line(f"first_plane = program // ({k.text(self._blocks)}) * {per_program}")
        flat = k.index("flat", f"block * {plan.block} + {k.arange(plan.block, 0, 1)}")
        live = k.below("live", flat, run_size, plan.block)
        plane = k.index("plane", f"first_plane + {flat} // ({k.text(self.plane_size)})")
        position = k.index("position", f"{flat} % ({k.text(self.plane_size)})")
        origin = k.index("origin", f"first_plane * ({k.text(self.plane_size)}) + {flat}")
        inner = unravel(position, size, self._inner)
        tiles = []
        for step in range(plan.planes):
            offset = origin + step * run_size
            whole = self.planes.is_number and self.planes % per_program == 0
            exists = None if whole else k.let("exists", f"{k.text(offset)} < {k.text(self.planes * self.plane_size)}")
            outer = unravel(plane + step * self._run, size, self._outer)
            masks = {plane: all_of(live, exists), position: None}
            tiles.append((offset, k.read(self.sources[0], [a + b for a, b in zip(outer, inner)], masks), exists))
        for offset, value, exists in tiles:
            k.store_tile(offset, [value], live, exists)


class SparseGradient(_GradientProgram):
    """Zeroes whole contiguous planes, then gathers only at the positions that some bin's index names.

    Bins that name the same position store the same sum there, so the order of their stores does not matter.
    """

    name = "adaptive max pool gradient"
    takes_epilogue = False  # some elements are stored twice

    def __init__(self, gradient: ir.Pointwise, indices: ir.Pointwise, axes: Sequence[Axis], plan: BackwardPlan) -> None:
        super().__init__(gradient, axes, plan)
        self.sources = [gradient, indices]

    def programs(self) -> sympy.Expr:
        return ceil_div(self.planes, self.plan.planes)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), (self.planes + self.plan.planes) * self.plane_size]

    def write(self, k: TileKernel) -> None:
        plan, (gradient, indices) = self.plan, self.sources
        plane_size = f"({k.text(self.plane_size)})"
        k.line(f"first_plane = program * {plan.planes}")
        k.line(f"last_plane = tl.minimum(first_plane + {plan.planes}, {k.text(self.planes)})")
        zeros = k.let("blank", f"tl.zeros([{plan.block}], {triton_type(compute_dtype(gradient.get_dtype()))})")
        with k.loop(0, plan.planes * self.plane_size, plan.block) as offset:
            flat = k.index("flat", f"first_plane * {plane_size} + {offset} + {k.arange(plan.block, 0, 1)}")
            k.store_tile(flat, [zeros], f"({flat} < last_plane * {plane_size})")
        k.line("tl.debug_barrier()")  # the zeros must land first

        bins = sympy_product([axis.bins for axis in self.axes])
        threads = 32 * plan.warps
        with k.loop(0, plan.planes * bins, threads) as offset:
            item = k.index("item", f"first_plane * ({k.text(bins)}) + {offset} + {k.arange(threads, 0, 1)}")
            live = k.let("live", f"{item} < last_plane * ({k.text(bins)})")
            named = k.read(indices, unravel(item, indices.get_size(), range(len(indices.get_size()))), {item: live})
            hit = k.let("hit", f"{live} & ({named} >= 0) & ({named} < {plane_size})")
            plane = k.index("plane", f"{item} // ({k.text(bins)})")
            position = k.index("position", f"{named}.to({k.index_dtype})")
            value = k.read(gradient, self.index_of(plane, position), {plane: hit, position: hit})
            k.store_tile(plane * self.plane_size + position, [value], hit)
