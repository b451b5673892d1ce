"""Chooses how the row kernel spreads its work over threads and programs. The limits were fitted on an H100."""

import math
from dataclasses import replace

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2
from inductor_ext.codegen.common.target import WARP
from inductor_ext.codegen.triton.rows.shape import LONGEST_HELD, MANY_THREADS, THREADS, RowPlan, RowShape
from inductor_ext.codegen.triton.rows.strided_plan import plan_strided_rows

_MOST_THREADS = 1024
_ELEMENTS_PER_THREAD = 16  # A thread that holds more of a row runs short of registers.
_SHORT_ROW = 64  # Up to this length, a thread takes 4 elements and not 8, so that more threads share the row.
_FILLS_REGISTERS = 26624  # A program that holds this many elements has a multiprocessor to itself.
_PARTLY_HELD_BYTES = 65536  # It pays to hold a part of a row of up to this size, and to read only the rest twice.
_BYTES_FOR_MANY_THREADS = 110_000  # A larger row stays in the L2 cache only if its program is alone.
_PROGRAM_BYTES = 1500  # Programs start at a fixed rate, so each has to read this much to keep the memory busy.
_PLENTY_OF_THREADS = 4096  # With this many threads for each multiprocessor, a program may take more rows.
_FEWEST_PARTS, _MOST_PARTS = 32, 256  # These bound the programs that share a row which is long enough.
_HELD_WITH_RIM = range(512, 5121)  # A held row of half precision gains from a rim at these lengths.
_LONGEST_FOR_ONE_PASS = 4096  # A kernel with one pass takes a row of up to this length in one step.
_WORTH_A_KERNEL = 64 << 20  # From this many bytes on, an even load on the multiprocessors saves more than a launch.


def plan_rows(shape: RowShape) -> RowPlan:
    if shape.run > 1:
        return plan_strided_rows(shape)
    if not shape.reduces:
        return _elementwise(shape)
    leaves_gpu_idle = 4 * shape.rows < 3 * shape.multiprocessors
    if shape.length > LONGEST_HELD // 2 and leaves_gpu_idle:
        return _split_rows(shape)
    if not shape.has_results and shape.length > _LONGEST_FOR_ONE_PASS:
        return _summaries(shape)
    return _long_rows(shape) if shape.length > LONGEST_HELD else _held_rows(shape)


def _rim_alignment(shape: RowShape) -> int:
    """Returns the ``aligned_to`` that gives a long row the widest loads."""
    return shape.widest_vector if shape.vector < shape.widest_vector and not shape.is_gathered else 1


def _split_rows(shape: RowShape) -> RowPlan:
    """Aims at four programs for each multiprocessor, and gives each at least one iteration of two chunks."""
    lanes = THREADS * max(shape.vector, 4)
    wanted = max(ceil_pow2(4 * shape.multiprocessors // shape.rows), _FEWEST_PARTS)
    parts = min(wanted, floor_pow2(shape.length // (2 * lanes)), _MOST_PARTS)
    return RowPlan(block=1, lanes=lanes, held=0, warps=THREADS // WARP, unroll=2, parts=parts)


def _held_rows(shape: RowShape) -> RowPlan:
    """Up to a warp for each row, a thread takes only a few elements. Beyond that, it takes as many as it can hold."""
    length, vector = shape.length, shape.vector
    if shape.is_static and shape.itemsize == 2 and vector <= 2 and length in _HELD_WITH_RIM and not shape.is_gathered:
        return _held_with_rim(shape)
    threads = min(ceil_pow2(math.ceil(length / max(4 if length <= _SHORT_ROW else 8, vector))), WARP)
    threads = min(max(threads, ceil_pow2(math.ceil(length / _ELEMENTS_PER_THREAD))), MANY_THREADS)
    lanes = threads * max(vector, 2 if length > _ELEMENTS_PER_THREAD * threads else 1)
    block = max(THREADS // threads, 1)
    if shape.rows * threads >= _PLENTY_OF_THREADS * shape.multiprocessors:
        block = max(block, ceil_pow2(math.ceil(_PROGRAM_BYTES / (length * shape.itemsize))))
    return RowPlan(block, lanes, held=math.ceil(length / lanes), warps=max(threads, THREADS) // WARP)


def _held_with_rim(shape: RowShape) -> RowPlan:
    """Holds a row in aligned vectors. Few threads share it, since each of them also runs the code of the rim."""
    vector, most_elements = shape.widest_vector, 40 if shape.operands == 1 else 24
    threads = max(ceil_pow2(math.ceil(shape.length / most_elements)), WARP)
    block, held = max(THREADS // threads, 1), math.ceil(shape.length / (threads * vector))
    return RowPlan(block, threads * vector, held, block * threads // WARP, aligned_to=vector)


def _long_rows(shape: RowShape) -> RowPlan:
    """Large programs keep few rows in flight, so that the second read finds them in the L2 cache.

    Each case gets the tile that was fastest for it.
    """
    vector, aligned_to, warps = shape.widest_vector, _rim_alignment(shape), MANY_THREADS // WARP
    lanes = MANY_THREADS * vector
    if shape.is_static and shape.itemsize < 8 and shape.length <= _FILLS_REGISTERS and aligned_to == 1:
        return RowPlan(1, lanes, math.ceil(shape.length / lanes), warps)
    if shape.operands > 1:
        return RowPlan(1, _MOST_THREADS * vector, 3, _MOST_THREADS // WARP, unroll=2, aligned_to=aligned_to)
    if shape.length * shape.itemsize <= _PARTLY_HELD_BYTES and aligned_to == 1:
        return RowPlan(1, lanes, LONGEST_HELD // lanes, warps, unroll=2)
    threads = MANY_THREADS if shape.length * shape.itemsize <= _BYTES_FOR_MANY_THREADS else _MOST_THREADS
    return RowPlan(1, threads * vector, 3, threads // WARP, unroll=4, aligned_to=aligned_to)


def _summaries(shape: RowShape) -> RowPlan:
    """A program streams one long row, or a part of one if the rows would load the multiprocessors unevenly."""
    threads, unroll = THREADS if shape.length <= 2 * LONGEST_HELD else 2 * THREADS, 8 // shape.operands
    lanes = threads * shape.widest_vector
    unroll = min(unroll, math.ceil(shape.length / lanes))
    is_large = shape.rows * shape.length * shape.itemsize >= _WORTH_A_KERNEL
    wanted = ceil_pow2(math.ceil(12 * shape.multiprocessors / shape.rows)) if is_large else 1
    parts = min(wanted, floor_pow2(shape.length // (2 * unroll * lanes)))
    # The end of the row is held, so that the loop needs no masks.
    held = unroll if parts == 1 and shape.is_static else 0
    return RowPlan(1, lanes, held, threads // WARP, unroll, parts, _rim_alignment(shape))


def _elementwise(shape: RowShape) -> RowPlan:
    """Each program takes a single step, which keeps neighbouring programs close to each other in memory."""
    if shape.length <= _LONGEST_FOR_ONE_PASS:
        plan = _held_rows(shape)
        return replace(plan, held=0, unroll=plan.held)
    lanes = 2 * THREADS * shape.widest_vector
    parts = math.ceil(shape.length / (2 * lanes))
    return RowPlan(1, lanes, 0, 2 * THREADS // WARP, 2, parts, _rim_alignment(shape))
