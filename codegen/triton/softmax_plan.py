"""How a softmax kernel spreads its work over lanes, warps and programs."""

from dataclasses import dataclass

from inductor_ext.codegen.triton.target import ceil_pow2


@dataclass(frozen=True)
class SoftmaxShape:
    rows: int
    length: int
    static_length: bool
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
    lanes = min(ceil_pow2(shape.length), 8192)
    return SoftmaxPlan(max(1024 // lanes, 1), lanes, 1, 4)
