"""Plans the row kernel for rows that are strided, so that neighbouring rows lie side by side in memory."""

import math

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2
from inductor_ext.codegen.common.target import SECTOR_BYTES, WARP
from inductor_ext.codegen.triton.rows.shape import LONGEST_HELD, MANY_THREADS, THREADS, RowPlan, RowShape

_LONGEST_HELD_STRIDED = 1024  # A longer row is read twice.
_CHUNKS = 5  # A row that is held is cut into about this many chunks.
_TILE = 2048  # A tile of short rows has about this many elements.
_LARGEST_TILE = LONGEST_HELD * 5 // 4  # A tile that stays in registers has up to this many elements.
_LONGEST_HELD_NARROW = 640  # Up to this length, such a tile still has 32 rows.
_MOST_LANES = 128  # A chunk has no more columns, so that the last one wastes few of them.
_USUAL_ROWS = 64  # A tile has this many rows, so that its loads are wide.
_FEWEST_ROWS = 16  # It shrinks to this many if the GPU would otherwise be idle.
_CACHE_LINE_BYTES = 128
_SHORTEST_OVERLAPPING = 32  # Shorter rows get tiles so wide that few of their sectors are shared.
_HELD_OF_WIDE_TILE = 448  # The largest program holds this many columns of a tile with the usual number of rows.
_MOST_VALUES = 80  # A thread of an overlapping program holds up to this many values.
_MOST_PARTS = 64  # No more programs than this share a row that is reduced.
_BUSY_THREADS = 1024  # A multiprocessor needs this many threads to keep the memory busy.


def plan_strided_rows(shape: RowShape) -> RowPlan:
    if not shape.reduces:
        return _elementwise(shape)
    if not shape.has_results and shape.rows >= _FEWEST_ROWS * shape.multiprocessors:
        return _summaries(shape)
    if shape.length > _LONGEST_HELD_STRIDED:
        return _long_rows(shape)
    return _overlapping(shape) or _short_rows(shape)


def _long_rows(shape: RowShape) -> RowPlan:
    """A program takes as many rows as share a cache line, and splits them if that leaves half the GPU idle."""
    block, unroll = min(ceil_pow2(shape.rows), _CACHE_LINE_BYTES // shape.itemsize), 4
    lanes = MANY_THREADS * max(shape.vector, 2) // block
    programs = math.ceil(shape.rows / block)
    wanted = ceil_pow2(shape.multiprocessors // programs) if 2 * programs < shape.multiprocessors else 1
    parts = min(wanted, floor_pow2(shape.length // (unroll * lanes)), _MOST_PARTS)
    return RowPlan(block, lanes, held=0, warps=MANY_THREADS // WARP, unroll=unroll, parts=parts)


def _short_rows(shape: RowShape) -> RowPlan:
    """A program holds many whole rows, and its loads run across them."""
    lanes = min(ceil_pow2(math.ceil(shape.length / _CHUNKS)), _MOST_LANES)
    held = math.ceil(shape.length / lanes)
    largest = _largest_tile(shape) if shape.vector == shape.widest_vector else _LARGEST_TILE
    block = min(max(_USUAL_ROWS, ceil_pow2(_TILE // shape.length)), floor_pow2(largest // (lanes * held)))
    while block > _FEWEST_ROWS and shape.rows < 2 * block * shape.multiprocessors:
        block //= 2
    elements_per_thread = 12 if shape.vector == 1 else 40  # Vector loads need fewer registers for their addresses.
    threads = ceil_pow2(block * lanes * held // elements_per_thread)
    return RowPlan(block, lanes, held, warps=min(max(threads, THREADS), MANY_THREADS) // WARP)


def _largest_tile(shape: RowShape) -> int:
    """Returns how many elements a tile may have if it overlaps or loads whole vectors. One operand allows more."""
    return _LARGEST_TILE * 5 // 4 if shape.operands == 1 else _LARGEST_TILE


def _overlapping(shape: RowShape) -> RowPlan | None:
    """Returns a plan whose programs overlap, if tiles would otherwise share sectors and the overlap costs less."""
    length, sector = shape.length, SECTOR_BYTES // shape.itemsize
    is_large = length >= _SHORTEST_OVERLAPPING and shape.rows >= _USUAL_ROWS * shape.multiprocessors
    if shape.run % sector == 0 or not is_large:
        return None
    overlap, widest = sector - shape.vector, _CACHE_LINE_BYTES // shape.itemsize * (2 if length <= 64 else 1)
    block = min(widest, floor_pow2(_largest_tile(shape) // length))
    if shape.itemsize == 2 and block < _USUAL_ROWS:  # A sector spans many rows, so a narrow tile is mostly overlap.
        if shape.operands > 1 or (shape.vector < shape.widest_vector and length <= _LONGEST_HELD_NARROW):
            return None
        if shape.vector < shape.widest_vector:  # Only a part of each row is held, to keep the tile wide.
            lanes = max(32, 16 * shape.vector)
            held, unroll = _HELD_OF_WIDE_TILE // lanes, _MOST_LANES // lanes
            return RowPlan(_USUAL_ROWS, lanes, held, 2 * MANY_THREADS // WARP, unroll, overlap=overlap)
        block = _USUAL_ROWS // 2
    threads = MANY_THREADS if block * length * shape.operands > _MOST_VALUES * 2 * THREADS else 2 * THREADS
    lanes = max(ceil_pow2(math.ceil(length / 12)), threads * shape.vector // block, sector)
    return RowPlan(block, lanes, math.ceil(length / lanes), threads // WARP, overlap=overlap)


def _summaries(shape: RowShape) -> RowPlan:
    """Each thread streams a few whole rows. Threads share their rows only as far as that is needed to fill the GPU."""
    vector = 2 if shape.is_gathered else min(shape.vector, 4)
    unroll = min(4 if vector > 1 else 8, shape.length)
    lanes = floor_pow2(min(_BUSY_THREADS * shape.multiprocessors * vector // shape.rows, shape.length // unroll))
    block = max(THREADS * vector // lanes, WARP)
    lanes = min(lanes, MANY_THREADS * vector // block)
    return RowPlan(block, lanes, 0, block * lanes // (vector * WARP), unroll)


def _elementwise(shape: RowShape) -> RowPlan:
    """A thread takes many elements of its rows, since it must first load or compute several numbers for each row."""
    if shape.is_gathered:
        block, lanes, warps, unroll = 2 * THREADS, 1, THREADS // WARP, 8
    else:
        lanes, warps, unroll = 4 if shape.length >= 64 else 1, 2 * THREADS // WARP, min(16 // shape.vector, 8)
        block = warps * WARP * shape.vector // lanes
    unroll = min(unroll, math.ceil(shape.length / lanes))
    steps, programs = math.ceil(shape.length / (lanes * unroll)), math.ceil(shape.rows / block)
    parts = max(min(math.ceil(16 * shape.multiprocessors / programs), steps // 2), 1)
    return RowPlan(block, lanes, 0, warps, unroll, math.ceil(steps / math.ceil(steps / parts)))
