"""What the planner of the row kernel is told, and what it decides."""

from dataclasses import dataclass

from inductor_ext.codegen.common.target import VECTOR_BYTES

THREADS, MANY_THREADS = 128, 512  # A program has the first number of threads, unless its rows need more.
LONGEST_HELD = 16384  # A program keeps this many elements in registers, and still shares its multiprocessor.


@dataclass(frozen=True)
class RowShape:
    rows: int
    length: int
    is_static: bool  # It is false if the length is symbolic.
    run: int  # This many rows lie side by side in memory. It is 1 when each row is contiguous.
    aligned: int  # This power of two divides the start of every contiguous stretch of memory.
    itemsize: int
    multiprocessors: int
    operands: int = 1  # The kernel reads this many values for each element.
    reduces: bool = True  # Whether the kernel has a first pass.
    has_results: bool = True  # Whether it has a second pass.
    is_gathered: bool = False  # Whether it computes its elements from smaller tensors, as it does for a resize.

    @property
    def widest_vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def vector(self) -> int:
        """How many elements one load can take, unless the plan has a rim."""
        return min(self.aligned, self.widest_vector)


@dataclass(frozen=True)
class RowPlan:
    block: int  # A program computes this many rows.
    lanes: int  # It loads a row in chunks of this many elements.
    held: int  # Up to this many chunks stay in registers. The rest of the row is streamed.
    warps: int
    unroll: int = 1  # One iteration of the loop over that rest takes this many chunks.
    parts: int = 1  # This many programs share each row. With more than one, each pass takes a kernel.
    # The chunks of each row start at an address that is a multiple of this. The elements around them are its rim.
    aligned_to: int = 1
    # Neighbouring programs both compute this many strided rows, so that each can store whole sectors of memory.
    overlap: int = 0
