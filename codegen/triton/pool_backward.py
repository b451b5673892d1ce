"""Kernels that write a pooling gradient plane by plane. Both evaluate the portable gather, so neither has atomics."""

import math
from collections.abc import Callable, Sequence

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._bins import Axis, ceil_div
from inductor_ext.codegen.arithmetic import compute_dtype, unravel
from inductor_ext.codegen.target import VECTOR_BYTES, WARP, ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.triton.tile_kernel import TileKernel, TileProgram, all_of

_WARPS = 4
_PLANES_PER_PROGRAM = 8
_SPARSE_SPAN = 2048


class _GradientProgram(TileProgram):
    warps = _WARPS

    def __init__(self, gradient: ir.Pointwise, axes: Sequence[Axis]) -> None:
        self.sources = [gradient]
        self.axes = axes
        self.size = gradient.get_size()
        self.batch_rank = len(self.size) - len(axes)
        self.vector = VECTOR_BYTES // gradient.get_dtype().itemsize

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), *(axis.largest_product for axis in self.axes)]

    def coordinates(self, k: TileKernel, flat: sympy.Expr, order: Sequence[int]) -> list[sympy.Expr]:
        """The index of the element that lies ``flat`` into the dimensions of ``order``; zero along the others."""
        index = unravel(flat, self.size, order)
        for dim, axis in enumerate(self.axes, self.batch_rank):
            if index[dim] != 0 and not axis.is_even:
                index[dim] = k.opaque("at", index[dim])
        return index


class DenseGradient(_GradientProgram):
    """Each lane keeps one position and steps through planes, so its bins are worked out once.

    Planes of an odd size are taken in runs that end on a vector boundary, which keeps the stores wide. With channels
    last, a "plane" is a whole image with all of its channels.
    """

    name = "adaptive pool gradient"

    def __init__(self, gradient: ir.Pointwise, axes: Sequence[Axis], order: Sequence[int]) -> None:
        super().__init__(gradient, axes)
        first_pooled = order.index(self.batch_rank)
        self._outer, self._inner = order[:first_pooled], order[first_pooled:]
        self._planes = sympy_product([self.size[dim] for dim in self._outer])
        self._plane_size = sympy_product([self.size[dim] for dim in self._inner])
        run = self.vector // math.gcd(self.vector, int(self._plane_size)) if self._plane_size.is_number else 1
        self._run = run if hint(self._planes) >= 4 * run else 1
        self._steps = min(floor_pow2(hint(self._planes) // self._run), _PLANES_PER_PROGRAM)
        self._block = min(max(ceil_pow2(hint(self._run * self._plane_size)), WARP), 4 * WARP * _WARPS)
        self.warps = min(self._block // WARP, _WARPS)
        self._blocks = ceil_div(self._run * self._plane_size, self._block)

    def programs(self) -> sympy.Expr:
        return self._blocks * ceil_div(self._planes, self._run * self._steps)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), (self._planes + self._run * self._steps) * self._plane_size]

    def write(self, k: TileKernel) -> None:
        run_size, per_program = self._run * self._plane_size, self._run * self._steps
        blocks, plane_size = f"({k.text(self._blocks)})", f"({k.text(self._plane_size)})"
        k.line(f"first_plane = program // {blocks} * {per_program}")
        flat = k.index("flat", f"program % {blocks} * {self._block} + {k.arange(self._block, 0, 1)}")
        live = k.below("live", flat, run_size, self._block)
        dividend = k.opaque("dividend", flat)
        plane = k.index("plane", f"first_plane + {dividend} // {plane_size}")
        origin = k.index("origin", f"first_plane * {plane_size} + {flat}")
        inner = self.coordinates(k, k.opaque("position", ModularIndexing(dividend, 1, self._plane_size)), self._inner)
        whole = self._planes.is_number and self._planes % per_program == 0
        tiles = []
        for step in range(self._steps):
            offset = origin + step * run_size
            exists = None if whole else k.let("exists", f"{k.text(offset)} < {k.text(self._planes * self._plane_size)}")
            index = [a + b for a, b in zip(unravel(plane + step * self._run, self.size, self._outer), inner)]
            tiles.append((offset, k.read(self.sources[0], index, {plane: all_of(live, exists)}), exists))
        for offset, value, exists in tiles:
            k.store_tile(offset, [value], live, exists)


class SparseGradient(_GradientProgram):
    """Zeroes a span of a contiguous gradient, then gathers only at the positions in it that some bin's index names.

    Bins that name the same position store the same sum there, so the order of their stores does not matter.
    """

    name = "adaptive max pool gradient"
    stores_twice = True

    def __init__(self, gradient: ir.Pointwise, indices: ir.Pointwise, axes: Sequence[Axis]) -> None:
        super().__init__(gradient, axes)
        self.sources = [gradient, indices]
        # Rows are the steps along the outermost axis that has any. They decide which bins can reach into a span.
        lead = next((number for number, axis in enumerate(axes) if axis.size != 1), 0)
        self._lead = axes[lead]
        self._row_size = sympy_product([axis.size for axis in axes[lead + 1 :]])
        self._row_bins = sympy_product([axis.bins for axis in axes[lead + 1 :]])
        self._span = max(ceil_pow2(16 * hint(self._row_bins)), _SPARSE_SPAN)  # or spans would rescan the same bins

    def programs(self) -> sympy.Expr:
        return ceil_div(sympy_product(self.size), self._span)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), sympy_product(self.size) + self._span]

    def write(self, k: TileKernel) -> None:
        gradient, indices = self.sources
        threads = WARP * self.warps
        block = threads * self.vector
        low = k.index("low", f"program * {self._span}")
        high = k.index("high", f"tl.minimum({low} + {self._span}, {k.text(sympy_product(self.size))})")
        blank = k.let("blank", f"tl.zeros([{block}], {triton_type(compute_dtype(gradient.get_dtype()))})")
        with k.loop(0, self._span, block) as offset:
            flat = k.index("flat", f"{low} + {offset} + {k.arange(block, 0, 1)}")
            k.store_tile(flat, [blank], k.below("live", flat, sympy_product(self.size), self._span))
        k.line("tl.debug_barrier()")  # the zeros must land first

        covers = self._lead.transposed()
        start = self._bin_row(k, FloorDiv(low, self._row_size), covers.start)
        stop = self._bin_row(k, FloorDiv(k.index("last", high - 1), self._row_size), covers.end)
        with k.loop(start, stop, threads) as offset:
            item = k.index("item", f"{offset} + {k.arange(threads, 0, 1)}")
            live = k.let("live", f"{item} < {stop}")
            bin_index = unravel(item, indices.get_size(), range(len(self.size)))
            named = k.read(indices, bin_index, {item: live})
            plane_size = sympy_product([axis.size for axis in self.axes])
            position = k.index("position", f"{named}.to({k.index_dtype})")
            batch = bin_index[: self.batch_rank]
            target = k.let("target", k.offset([*batch, *[0] * len(self.axes)]) + position)
            valid = f"({named} >= 0) & ({named} < {k.text(plane_size)})"
            hit = k.let("hit", f"{live} & {valid} & ({target} >= {low}) & ({target} < {high})")
            pooled = self.coordinates(k, position, range(self.batch_rank, len(self.size)))[self.batch_rank :]
            masks = dict.fromkeys([item, position, *(each for each in pooled if each.is_Symbol)], hit)
            k.store_tile(target, [k.read(gradient, [*batch, *pooled], masks)], hit)

    def _bin_row(self, k: TileKernel, row: sympy.Expr, edge: Callable[[sympy.Expr], sympy.Expr]) -> str:
        """Where, among all bins of all planes, those that cover ``row`` begin or end."""
        plane, within = FloorDiv(row, self._lead.size), k.opaque("row", ModularIndexing(row, 1, self._lead.size))
        return k.let("edge", (plane * self._lead.bins + edge(within)) * self._row_bins)
