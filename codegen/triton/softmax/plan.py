"""How a softmax kernel spreads its work over lanes, warps and programs. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2
from inductor_ext.codegen.common.target import VECTOR_BYTES, WARP

_THREADS = 128
_LONGEST_HELD = 16384  # elements that one program keeps in registers
_FILLS_REGISTERS = 26624  # elements; a program that holds them has its multiprocessor to itself
_PROGRAM_BYTES = 1500  # programs start at a fixed rate, so each must read this much


@dataclass(frozen=True)
class SoftmaxShape:
    rows: int
    length: int
    is_static: bool  # whether the length is
    run: int  # rows that lie side by side in memory: 1 when each row is contiguous
    aligned: int  # a power of two that divides the start of every run or row
    itemsize: int
    multiprocessors: int


@dataclass(frozen=True)
class SoftmaxPlan:
    block: int  # rows per program
    lanes: int  # elements of a row in one chunk
    held: int  # chunks that stay in registers; the rest of the row is read twice
    warps: int
    unroll: int = 1  # chunks per iteration over the rest
    parts: int = 1  # pieces of each row that go to different programs, in two kernels


def plan_softmax(shape: SoftmaxShape) -> SoftmaxPlan:
    vector = min(shape.aligned, VECTOR_BYTES // shape.itemsize)
    return _side_by_side(shape, vector) if shape.run > 1 else _contiguous(shape, vector)


def _contiguous(shape: SoftmaxShape, vector: int) -> SoftmaxPlan:
    length = shape.length
    if length > _LONGEST_HELD // 2 and 4 * shape.rows < 3 * shape.multiprocessors:
        lanes = _THREADS * max(vector, 4)
        wanted = max(ceil_pow2(4 * shape.multiprocessors // shape.rows), 32)
        parts = min(wanted, floor_pow2(length // (2 * lanes)), 256)
        return SoftmaxPlan(1, lanes, 0, _THREADS // WARP, unroll=2, parts=parts)
    if length > _LONGEST_HELD:
        return _long_rows(shape, vector)
    # Up to a warp per row, threads are added while each has a few loads; past that, while each has 16 elements.
    threads = min(ceil_pow2(math.ceil(length / max(4 if length <= 64 else 8, vector))), WARP)
    threads = min(max(threads, ceil_pow2(math.ceil(length / 16))), 512)
    lanes = threads * max(vector, 2 if length > 16 * threads else 1)
    held = math.ceil(length / lanes)
    block = max(_THREADS // threads, 1)
    if shape.rows * threads >= 4096 * shape.multiprocessors:
        block = max(block, ceil_pow2(math.ceil(_PROGRAM_BYTES / (length * shape.itemsize))))
    return SoftmaxPlan(block, lanes, held, max(threads, _THREADS) // WARP)


def _long_rows(shape: SoftmaxShape, vector: int) -> SoftmaxPlan:
    """Large programs keep few rows in flight, so that the second read finds them in the L2 cache."""
    if shape.is_static and shape.itemsize < 8 and shape.length <= _FILLS_REGISTERS:
        lanes = 512 * max(vector, 4)
        return SoftmaxPlan(1, lanes, math.ceil(shape.length / lanes), 16)
    if vector == 1 and shape.itemsize == 8:
        return SoftmaxPlan(1, 2048, 0, 16, unroll=4)
    if not shape.is_static and shape.itemsize == 2:
        return SoftmaxPlan(1, 2048, 8, 16, unroll=2)
    if shape.length * shape.itemsize <= 65536 and vector > 1:
        return SoftmaxPlan(1, 512 * vector, 32 // vector, 16, unroll=2)
    return SoftmaxPlan(1, 1024 * max(vector, 2), 0 if vector > 1 else 8, 32, unroll=4)


def _side_by_side(shape: SoftmaxShape, vector: int) -> SoftmaxPlan:
    """Rows are strided, so loads run across many of them."""
    length = shape.length
    if length > _LONGEST_HELD // 16:
        block = min(ceil_pow2(shape.rows), 128 // shape.itemsize)
        lanes = 512 * max(vector, 2) // block
        programs = math.ceil(shape.rows / block)
        wanted = ceil_pow2(shape.multiprocessors // programs) if 2 * programs < shape.multiprocessors else 1
        return SoftmaxPlan(block, lanes, 0, 16, unroll=4, parts=min(wanted, floor_pow2(length // (4 * lanes)), 64))
    lanes = ceil_pow2(math.ceil(length / 5))
    held = math.ceil(length / lanes)
    block = min(max(64, ceil_pow2(2048 // length)), floor_pow2(_LONGEST_HELD * 5 // 4 // (lanes * held)))
    while block > 16 and shape.rows < 2 * block * shape.multiprocessors:
        block //= 2
    threads = ceil_pow2(block * lanes * held // (12 if vector == 1 else 40))
    return SoftmaxPlan(block, lanes, held, min(max(threads, _THREADS), 512) // WARP)
