"""The kernels of the pooling gradients. Both evaluate the gather that the lowering gives them, and use no atomics."""

import math
from collections.abc import Callable, Sequence

import sympy
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import ceil_div, ceil_pow2, floor_pow2, hint, is_multiple, unravel
from inductor_ext.codegen.common.target import SECTOR_BYTES, VECTOR_BYTES, WARP
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram, all_of

PLANES_PER_PROGRAM = 8  # A program of the dense gradient reuses its bins for up to this many planes.
_WARPS = 4
_THREADS = _WARPS * WARP
# The dense gradient lengthens its runs until at most this share of its lanes is idle, as long as this many runs remain.
_MOST_IDLE, _FEWEST_RUNS = 0.1, 256
_SPAN_BYTES = 4096  # A program of the sparse gradient takes at least this many bytes of pixels.
_SPAN_BYTES_PER_BIN = 32  # It also takes this many for each bin in a row, since shorter spans would scan the same bins.
_SHARE_BYTES = 64  # With channels last, one program of the sparse gradient takes this many bytes of channels.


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
        """Returns the index of position ``flat`` within the dimensions of ``order``, with zeros along the others."""
        index = unravel(flat, self.size, order)
        for dim, axis in enumerate(self.axes, self.batch_rank):
            if index[dim] != 0 and not axis.is_even:
                index[dim] = k.opaque("at", index[dim])
        return index


class DenseGradient(_GradientProgram):
    """Writes every element. Each lane keeps one position and steps through planes, so it finds its bins once.

    A *run* is a few neighbouring planes whose positions are spread over the lanes together, so that a small plane
    leaves few lanes idle. With channels last, a "plane" is a whole image with all of its channels.
    """

    name = "adaptive pool gradient"

    def __init__(self, gradient: ir.Pointwise, axes: Sequence[Axis], order: Sequence[int]) -> None:
        super().__init__(gradient, axes)
        first_pooled = order.index(self.batch_rank)
        self._outer, self._inner = order[:first_pooled], order[first_pooled:]
        self._planes = sympy_product([self.size[dim] for dim in self._outer])
        self._plane_size = sympy_product([self.size[dim] for dim in self._inner])
        if order[-1] < self.batch_rank and (self.size[order[-1]] / self.vector).is_integer:
            # Each thread takes a whole vector of channels.
            lanes, steps, self._run = self.vector * _THREADS, 2, 1
        else:
            lanes, steps = (4 if len(gradient.get_reads()) <= 2 else 2) * _THREADS, PLANES_PER_PROGRAM
            self._run = self._planes_in_a_run(lanes)
        self._steps = min(floor_pow2(hint(self._planes) // self._run), steps)
        self.stores = self._steps
        self._block = min(max(ceil_pow2(hint(self._run * self._plane_size)), WARP), lanes)
        self.warps = min(self._block // WARP, _WARPS)
        self._blocks = ceil_div(self._run * self._plane_size, self._block)

    def _planes_in_a_run(self, lanes: int) -> int:
        """Returns the shortest run that fills its programs and ends on a vector boundary, so that stores are wide."""
        size, planes = hint(self._plane_size), hint(self._planes)
        unit = self.vector // math.gcd(self.vector, size) if self._plane_size.is_number else 1
        for run in range(unit, planes // _FEWEST_RUNS + 1, unit):
            idle = -(run * size) % lanes
            if idle <= _MOST_IDLE * run * size:
                return run
        return unit if planes >= 4 * unit else 1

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
        position = k.opaque("position", flat)
        # The plane is still a tensor, because a load from a scalar address cannot take a mask of lanes.
        if self._run == 1:
            plane = k.index("plane", f"first_plane + tl.zeros([1], {k.index_dtype})")
        else:
            plane = k.index("plane", f"first_plane + {position} // {plane_size}")
            position = k.opaque("position", ModularIndexing(position, 1, self._plane_size))
        origin = k.index("origin", f"first_plane * {plane_size} + {flat}")
        inner = self.coordinates(k, position, self._inner)
        masks = dict.fromkeys([position, *(each for each in inner if each.is_Symbol)], live)
        whole = self._planes.is_number and self._planes % per_program == 0
        tiles = []
        for step in range(self._steps):
            offset = origin + step * run_size
            exists = None if whole else k.let("exists", f"{k.text(offset)} < {k.text(self._planes * self._plane_size)}")
            index = [a + b for a, b in zip(unravel(plane + step * self._run, self.size, self._outer), inner)]
            tiles.append((offset, k.read(self.sources[0], index, {**masks, plane: all_of(live, exists)}), exists))
        for offset, value, exists in tiles:
            k.store_tile(offset, [value], live, exists)


class SparseGradient(_GradientProgram):
    """Zeroes a span of pixels, then gathers only at the positions in it that some bin's index names.

    Bins that name the same position store the same sum there, so the order of their stores does not matter. A pixel is
    one element or, with channels last, all channels at one position. Several programs may share those out.
    """

    name = "adaptive max pool gradient"
    stores_twice = True

    def __init__(self, gradient: ir.Pointwise, indices: ir.Pointwise, axes: Sequence[Axis], is_last: bool) -> None:
        super().__init__(gradient, axes)
        self.sources = [gradient, indices]
        self._is_last = is_last
        self._pixel_dims = [dim for dim in range(len(self.size)) if not (is_last and dim == 1)]
        self._pixels = sympy_product([self.size[dim] for dim in self._pixel_dims])
        self._depth = sympy.sympify(self.size[1] if is_last else 1)
        itemsize = gradient.get_dtype().itemsize
        share = math.gcd(int(self._depth), _SHARE_BYTES // itemsize) if self._depth.is_number else 0
        self._width = sympy.Integer(share) if share * itemsize >= SECTOR_BYTES else self._depth
        # A row is one step along the outermost axis that is longer than 1. Rows decide which bins reach into a span.
        lead = next((number for number, axis in enumerate(axes) if axis.size != 1), 0)
        self._lead = axes[lead]
        self._row_size = sympy_product([axis.size for axis in axes[lead + 1 :]])
        self._row_bins = sympy_product([axis.bins for axis in axes[lead + 1 :]])
        self._span = ceil_pow2(
            max(_SPAN_BYTES_PER_BIN * hint(self._row_bins), _SPAN_BYTES // max(hint(self._width), 1)) // itemsize
        )

    def programs(self) -> sympy.Expr:
        return ceil_div(self._pixels, self._span) * (self._depth / self._width)

    def large_indices(self) -> Sequence[sympy.Expr]:
        return [*super().large_indices(), (self._pixels + self._span) * self._depth]

    def write(self, k: TileKernel) -> None:
        grid = [ceil_div(self._pixels, self._span), self._depth / self._width]
        span, share = unravel(k.index("block", "program"), grid, range(2))
        low = k.index("low", span * self._span if span != 0 else "program * 0")
        high = k.index("high", f"tl.minimum({low} + {self._span}, {k.text(self._pixels)})")
        self._zero(k, low, high, share * self._width)
        k.line("tl.debug_barrier()")  # All the zeros must be written before any gradient is.
        self._gather(k, low, high, share * self._width)

    def _zero(self, k: TileKernel, low: sympy.Symbol, high: sympy.Symbol, first_channel: sympy.Expr) -> None:
        """Zeroes the span.

        A mask of unknown alignment would rule out vector stores, so in that case only the last block has a mask.
        """
        block = WARP * self.warps * self.vector
        blank = k.let("blank", f"tl.zeros([{block}], {triton_type(compute_dtype(self.sources[0].get_dtype()))})")
        count = k.let("count", f"({high} - {low}) * ({k.text(self._width)})")
        loops: list[tuple[sympy.Expr | int | str, sympy.Expr | str, bool]]
        if is_multiple(sympy_product(self.size), self.vector):
            loops = [(0, self._span * self._width, True)]
        else:
            whole = k.let("whole", f"{count} // {block} * {block}")
            loops = [(0, whole, False), (whole, count, True)]
        for start, stop, is_masked in loops:
            with k.loop(start, stop, block) as offset:
                item = k.index("item", f"{offset} + {k.arange(block, 0, 1)}")
                gaps = FloorDiv(item, self._width) * (self._depth - self._width)
                live = k.let("live", f"{item} < {count}") if is_masked else None
                k.store_tile(low * self._depth + first_channel + item + gaps, [blank], live)

    def _gather(self, k: TileKernel, low: sympy.Symbol, high: sympy.Symbol, first_channel: sympy.Expr) -> None:
        (gradient, indices), covers, threads = self.sources, self._lead.transposed(), WARP * self.warps
        plane_size = sympy_product([axis.size for axis in self.axes])
        start = self._bin_row(k, FloorDiv(low, self._row_size), covers.start)
        stop = self._bin_row(k, FloorDiv(k.index("last", high - 1), self._row_size), covers.end)
        with k.loop(start, stop, threads) as offset:
            item = k.index("item", f"{offset} + {k.arange(threads, 0, 1)}")
            live = k.let("live", f"{item} < {stop}")
            bin_index = unravel(FloorDiv(item, self._width), indices.get_size(), self._pixel_dims)
            channel = first_channel + ModularIndexing(item, 1, self._width)
            if self._is_last:
                bin_index[1] = channel
            named = k.read(indices, bin_index, {item: live})
            position = k.index("position", f"{named}.to({k.index_dtype})")
            plane = FloorDiv(item, self._width * self._lead.bins * self._row_bins)
            pixel = k.index("pixel", plane * plane_size + position)
            valid = f"({named} >= 0) & ({named} < {k.text(plane_size)})"
            hit = k.let("hit", f"{live} & {valid} & ({pixel} >= {low}) & ({pixel} < {high})")
            pooled = self.coordinates(k, position, range(self.batch_rank, len(self.size)))[self.batch_rank :]
            masks = dict.fromkeys([item, position, *(each for each in pooled if each.is_Symbol)], hit)
            value = k.read(gradient, [*bin_index[: self.batch_rank], *pooled], masks)
            k.store_tile(pixel * self._depth + channel, [value], hit)

    def _bin_row(self, k: TileKernel, row: sympy.Expr, edge: Callable[[sympy.Expr], sympy.Expr]) -> str:
        """Returns the flat position, among the bins of all planes, where the bins that cover ``row`` begin or end."""
        plane, within = FloorDiv(row, self._lead.size), k.opaque("row", ModularIndexing(row, 1, self._lead.size))
        return k.let("edge", (plane * self._lead.bins + edge(within)) * self._row_bins * self._width)
