"""Estimates how long a launch of the window kernel takes, in microseconds.

The counts of instructions and registers follow the machine code of sample kernels. The rates were fitted to the times
of some 900 plans on an H200, and the rate of the memory is an H100's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.patch import shares_partial_results
from inductor_ext.codegen.common.target import SECTOR_BYTES, WARP
from inductor_ext.codegen.triton.tile.build_cost import BuildCost
from inductor_ext.codegen.triton.window.runs import Run
from inductor_ext.codegen.triton.window.shape import WindowPlan, WindowShape

_LAUNCH = 2.0
_LATENCY = 0.25  # A thread waits this long for its loads.
# In one microsecond, one multiprocessor moves this many bytes of memory, runs this many of its threads' instructions,
# and takes this many lines of its L1 cache.
_MEMORY_RATE, _INSTRUCTION_RATE, _LINE_RATE = 23_000, 195_000, 2_600
LINE_BYTES = 128
_DIVISION_COST, _SYMBOLIC_DIVISION_COST = 6, 25  # A division by a constant, or by a size, takes this many instructions.
_SYMBOLIC_SCALE_COST = 70  # Working out the scale of a resize from symbolic sizes takes this many instructions.
_LOOP_COST = 4  # Each iteration of a loop takes this many instructions besides its taps.
_THREAD_RATE = 750  # One thread on its own runs this many instructions in a microsecond.
_REGISTERS, _MOST_RESIDENT_THREADS = 65_536, 2048  # These are the limits of one multiprocessor.
_MOST_REGISTERS, _LOADS_IN_FLIGHT = 200, 24  # These are the limits of one thread.


class Work(NamedTuple):
    """What a thread does along one dimension, in each iteration of its loop if it has one."""

    items: int
    outputs: int
    inputs: int  # It uses this many different inputs.
    loads: int
    advance: float  # The next thread's inputs lie this far on.
    adds: int
    held: int  # It needs this many inputs at a time.
    position: int  # It spends this many instructions on finding its place, once.
    setup: int  # It spends this many on finding its taps.
    iterations: int = 1


def work_of(run: Run, is_folded: bool, is_associative: bool, chunk: int) -> Work:
    window, items = run.window, hint(run.items)
    position = 0 if run.items == 1 else _DIVISION_COST if run.items.is_number else _SYMBOLIC_DIVISION_COST
    if not run.is_regular:
        position += 0 if window.is_static else _SYMBOLIC_SCALE_COST
        widest = max(hint(window.widest), 1)
        taps = run.unroll or widest
        advance = hint(window.size) / max(hint(window.bins), 1)
        setup, iterations = taps * window.tap_cost + _LOOP_COST * bool(run.unroll), math.ceil(widest / taps)
        return Work(items, 1, taps, taps, advance, taps, 1, position, setup, iterations)
    windows = [run.existing(window.regular_taps(output)) for output in run.outputs]
    positions = {tap.position for taps in windows for tap in taps}
    adds, held = sum(map(len, windows)), min(max(map(len, windows)), len(windows) + 1)
    if windows[0] and windows[0][0].weight is None:
        adds -= len(windows)
    if is_associative and shares_partial_results(windows):
        adds = min(adds, len(positions) + 2 * len(windows) - 3)
    loads = len({each // chunk for each in positions})
    setup = loads if is_folded and items > 1 else 0
    return Work(
        items, len(windows), max(len(positions), 1), max(loads, 1), run.advance, max(adds, 0), held, position, setup
    )


class Estimate(NamedTuple):
    threads: int
    instructions: float  # Each thread runs this many.
    lines: float  # Each warp takes this many lines of the L1 cache.
    memory_bytes: float
    registers: float
    waits: int  # Each thread waits for its loads this many times.
    build: BuildCost

    @property
    def is_feasible(self) -> bool:
        return self.registers <= _MOST_REGISTERS and self.build.is_affordable

    def microseconds(self, multiprocessors: int) -> float:
        threads = self.threads / multiprocessors
        alone = self.waits * _LATENCY + self.instructions / _THREAD_RATE
        limits = (
            self.memory_bytes / multiprocessors / _MEMORY_RATE,
            threads * self.instructions / _INSTRUCTION_RATE,
            threads / WARP * self.lines / _LINE_RATE,
            threads / min(_REGISTERS / self.registers, _MOST_RESIDENT_THREADS) * alone,
        )
        # The limits overlap, but not perfectly. The kernel is also slow while its first and last threads run.
        return _LAUNCH + 1.5 * alone + sum(each**3 for each in limits) ** (1 / 3)


def copy_microseconds(memory_bytes: float, multiprocessors: int) -> float:
    return _LAUNCH + memory_bytes / multiprocessors / _MEMORY_RATE


def estimate(shape: WindowShape, plan: WindowPlan, work: Sequence[Work], elements: tuple[int, int]) -> Estimate:
    """``elements`` counts the inputs that are fetched, and the outputs."""
    inner, parts, lanes = work[shape.order[-1]], len(shape.fold.identity), plan.lanes
    iterations = math.prod(each.iterations for each in work)
    inputs, outputs = math.prod(each.inputs for each in work), math.prod(each.outputs for each in work)
    loads, stores = math.prod(each.loads for each in work), math.ceil(outputs / plan.store)
    adds, held, states = 0, 0, inputs
    for dim in shape.folded_dims:
        across = states // work[dim].inputs
        adds, states = adds + across * work[dim].adds, across * work[dim].outputs
        held = work[dim].held * across
    is_static = all(window.is_static for window in shape.all_windows)
    read_bytes = [*[shape.read_bytes[0]] * shape.producer.accesses, *shape.read_bytes[1:]]
    # An access takes instructions for its address, a narrow input one to unpack it, and an output one to pack it. The
    # outputs of a store that is not aligned also move between threads.
    per_access = 2 if is_static else 4
    per_input = shape.producer.operations + sum(size < 4 for size in shape.read_bytes)
    is_aligned = hint(shape.result_size[shape.order[-1]]) % plan.store == 0 and (is_static or plan.store == 1)
    per_output = len(shape.written_bytes) * (1 if is_aligned else 5)
    setup = sum(each.setup for each in work)
    body = setup + loads * len(read_bytes) * per_access + lanes * (inputs * per_input + adds * shape.fold.cost)
    instructions = (
        15
        + sum(each.position for each in work)
        + iterations * body
        + stores * len(shape.written_bytes) * per_access
        + lanes * outputs * per_output
    )

    def lines(itemsize: int, width: int, distance: float) -> float:
        """A warp's access takes every line between its first and last thread, and a line for each row that it meets."""
        spanned = WARP * min(max(distance, width) * itemsize, LINE_BYTES) / LINE_BYTES
        return max(spanned, 1.5) + min(WARP * lanes / inner.items, WARP) / 4

    threads = math.prod(each.items for each in work) // lanes
    words = lanes * parts * max(shape.fold.computed_dtypes[0].itemsize // 4, 1)
    return Estimate(
        threads=threads,
        instructions=instructions,
        lines=iterations * loads * sum(lines(size, plan.chunk, inner.advance * lanes) for size in read_bytes)
        + stores * sum(2 * lines(size, plan.store, inner.outputs * lanes) for size in shape.written_bytes),
        memory_bytes=elements[0] * sum(shape.read_bytes)
        + elements[1] * sum(size * _partial_sectors(shape, plan, size) for size in shape.written_bytes),
        registers=30 + words * (min(inputs, outputs) / 2 + held) + (0 if is_static else 2 * loads**0.5),
        waits=iterations * math.ceil(loads * len(read_bytes) / _LOADS_IN_FLIGHT),
        build=BuildCost(
            loads * len(read_bytes) + stores * len(shape.written_bytes),
            setup + 3 * loads + inputs * (parts + shape.producer.operations) + adds * parts**2 + 2 * outputs,
        ),
    )


def _partial_sectors(shape: WindowShape, plan: WindowPlan, itemsize: int) -> float:
    """Returns how much longer the stores take because a warp writes stretches that end within a sector."""
    stretch = itemsize
    for dim in reversed(shape.order):
        if plan.patch[dim] > (plan.store if dim == shape.order[-1] else 1):
            return 1 + SECTOR_BYTES / max(stretch, SECTOR_BYTES) if stretch % SECTOR_BYTES else 1
        stretch *= hint(shape.result_size[dim])
    return 1
