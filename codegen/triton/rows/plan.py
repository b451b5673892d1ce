"""Chooses how a softmax kernel spreads its work over threads and programs. The limits were fitted on an H100."""

import math
from dataclasses import dataclass

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP

_THREADS = 128  # A program has this many threads, unless one row needs more.
_MANY_THREADS, _MOST_THREADS = 512, 1024  # Programs for long rows have one of these sizes.
_ELEMENTS_PER_THREAD = 16  # A thread that holds more of a row runs short of registers.
_SHORT_ROW = 64  # Up to this length, a thread takes 4 elements and not 8, so that more threads share the row.
_LONGEST_HELD = 16384  # A program keeps this many elements in registers, and still shares its multiprocessor.
_FILLS_REGISTERS = 26624  # A program that holds this many elements has a multiprocessor to itself.
_PARTLY_HELD_BYTES = 65536  # It pays to hold the start of a row of up to this size, and to read only the rest twice.
_PROGRAM_BYTES = 1500  # Programs start at a fixed rate, so each has to read this much to keep the memory busy.
_PLENTY_OF_THREADS = 4096  # With this many threads for each multiprocessor, a program may take more rows.
_FEWEST_PARTS, _MOST_PARTS = 32, 256  # These bound the programs that share a contiguous row which is long enough.

# These limits are for rows that are strided, so that neighbouring rows lie side by side in memory.
_LONGEST_HELD_STRIDED = 1024  # A longer row is read twice.
_STRIDED_CHUNKS = 5  # A row that is held is cut into about this many chunks.
_STRIDED_TILE = 2048  # A tile of short rows has about this many elements.
_MOST_STRIDED_TILE = _LONGEST_HELD * 5 // 4  # No tile that stays in registers has more elements.
_USUAL_STRIDED_ROWS = 64  # A tile has this many rows, so that its loads are wide.
_FEWEST_STRIDED_ROWS = 16  # It shrinks to this many if the GPU would otherwise be idle.
_CACHE_LINE_BYTES = 128
_MOST_STRIDED_PARTS = 64  # No more programs than this share a strided row.


@dataclass(frozen=True)
class RowShape:
    rows: int
    length: int
    is_static: bool  # It is false if the length is symbolic.
    run: int  # This many rows lie side by side in memory. It is 1 when each row is contiguous.
    aligned: int  # This power of two divides the start of every contiguous stretch of memory.
    itemsize: int
    multiprocessors: int
    operands: int = 1
    reduces: bool = True
    has_results: bool = True


@dataclass(frozen=True)
class RowPlan:
    block: int  # A program computes this many rows.
    lanes: int  # It loads a row in chunks of this many elements.
    held: int  # This many chunks stay in registers. The rest of the row is read twice.
    warps: int
    unroll: int = 1  # One iteration of the loop over that rest takes this many chunks.
    parts: int = 1  # This many programs share each row. With more than one, the softmax takes two kernels.
    aligned_to: int = 1


def plan_rows(shape: RowShape) -> RowPlan:
    vector = min(shape.aligned, VECTOR_BYTES // shape.itemsize)
    if not (shape.reduces and shape.has_results):
        if shape.run > 1:
            return RowPlan(256, 2, 0, 4, 4)
        return RowPlan(1, 1024, 0, 4, 4, 2, 8 if shape.aligned < 8 else 1)
    if shape.run > 1:
        is_long = shape.length > _LONGEST_HELD_STRIDED
        return _long_strided_rows(shape, vector) if is_long else _short_strided_rows(shape, vector)
    leaves_gpu_idle = 4 * shape.rows < 3 * shape.multiprocessors
    if shape.length > _LONGEST_HELD // 2 and leaves_gpu_idle:
        return _split_rows(shape, vector)
    return _long_rows(shape, vector) if shape.length > _LONGEST_HELD else _held_rows(shape, vector)


def _split_rows(shape: RowShape, vector: int) -> RowPlan:
    """Aims at four programs for each multiprocessor, and gives each at least one iteration of two chunks."""
    lanes = _THREADS * max(vector, 4)
    wanted = max(ceil_pow2(4 * shape.multiprocessors // shape.rows), _FEWEST_PARTS)
    parts = min(wanted, floor_pow2(shape.length // (2 * lanes)), _MOST_PARTS)
    return RowPlan(block=1, lanes=lanes, held=0, warps=_THREADS // WARP, unroll=2, parts=parts)


def _held_rows(shape: RowShape, vector: int) -> RowPlan:
    """Up to a warp for each row, a thread takes only a few elements. Beyond that, it takes as many as it can hold."""
    length = shape.length
    threads = min(ceil_pow2(math.ceil(length / max(4 if length <= _SHORT_ROW else 8, vector))), WARP)
    threads = min(max(threads, ceil_pow2(math.ceil(length / _ELEMENTS_PER_THREAD))), _MANY_THREADS)
    lanes = threads * max(vector, 2 if length > _ELEMENTS_PER_THREAD * threads else 1)
    block = max(_THREADS // threads, 1)
    if shape.rows * threads >= _PLENTY_OF_THREADS * shape.multiprocessors:
        block = max(block, ceil_pow2(math.ceil(_PROGRAM_BYTES / (length * shape.itemsize))))
    return RowPlan(block, lanes, held=math.ceil(length / lanes), warps=max(threads, _THREADS) // WARP)


def _long_rows(shape: RowShape, vector: int) -> RowPlan:
    """Large programs keep few rows in flight, so that the second read finds them in the L2 cache.

    Each case gets the tile that was fastest for it.
    """
    warps = _MANY_THREADS // WARP
    if shape.is_static and shape.itemsize < 8 and shape.length <= _FILLS_REGISTERS:
        lanes = _MANY_THREADS * max(vector, 4)
        return RowPlan(block=1, lanes=lanes, held=math.ceil(shape.length / lanes), warps=warps)
    if vector == 1 and shape.itemsize == 8:
        return RowPlan(block=1, lanes=4 * _MANY_THREADS, held=0, warps=warps, unroll=4)
    if not shape.is_static and shape.itemsize == 2:
        return RowPlan(block=1, lanes=4 * _MANY_THREADS, held=8, warps=warps, unroll=2)
    if shape.length * shape.itemsize <= _PARTLY_HELD_BYTES and vector > 1:
        lanes = _MANY_THREADS * vector
        return RowPlan(block=1, lanes=lanes, held=_LONGEST_HELD // lanes, warps=warps, unroll=2)
    lanes = _MOST_THREADS * max(vector, 2)
    return RowPlan(block=1, lanes=lanes, held=0 if vector > 1 else 8, warps=_MOST_THREADS // WARP, unroll=4)


def _long_strided_rows(shape: RowShape, vector: int) -> RowPlan:
    """A program takes as many rows as share a cache line, and splits them if that leaves half the GPU idle."""
    block, unroll = min(ceil_pow2(shape.rows), _CACHE_LINE_BYTES // shape.itemsize), 4
    lanes = _MANY_THREADS * max(vector, 2) // block
    programs = math.ceil(shape.rows / block)
    wanted = ceil_pow2(shape.multiprocessors // programs) if 2 * programs < shape.multiprocessors else 1
    parts = min(wanted, floor_pow2(shape.length // (unroll * lanes)), _MOST_STRIDED_PARTS)
    return RowPlan(block, lanes, held=0, warps=_MANY_THREADS // WARP, unroll=unroll, parts=parts)


def _short_strided_rows(shape: RowShape, vector: int) -> RowPlan:
    """A program holds many whole rows, and its loads run across them."""
    lanes = ceil_pow2(math.ceil(shape.length / _STRIDED_CHUNKS))
    held = math.ceil(shape.length / lanes)
    block = max(_USUAL_STRIDED_ROWS, ceil_pow2(_STRIDED_TILE // shape.length))
    block = min(block, floor_pow2(_MOST_STRIDED_TILE // (lanes * held)))
    while block > _FEWEST_STRIDED_ROWS and shape.rows < 2 * block * shape.multiprocessors:
        block //= 2
    elements_per_thread = 12 if vector == 1 else 40  # Vector loads need fewer registers for their addresses.
    threads = ceil_pow2(block * lanes * held // elements_per_thread)
    return RowPlan(block, lanes, held, warps=min(max(threads, _THREADS), _MANY_THREADS) // WARP)
