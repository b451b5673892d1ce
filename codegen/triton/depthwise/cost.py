"""Estimates how long a launch of a depthwise kernel takes, with the window kernel's model of a multiprocessor.

The counts follow the machine code of sample kernels, and were then fitted to the times of some 900 plans on an H100.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inductor_ext.codegen.common.arithmetic import ceil_pow2, hint
from inductor_ext.codegen.common.target import WARP
from inductor_ext.codegen.triton.depthwise.box import line_axis, load_starts
from inductor_ext.codegen.triton.depthwise.shape import DepthwisePlan, DepthwiseShape
from inductor_ext.codegen.triton.depthwise.stretch import Stretch
from inductor_ext.codegen.triton.tile.build_cost import BuildCost
from inductor_ext.codegen.triton.window.cost import LINE_BYTES, Estimate

# A thread spends about this many instructions on each of these things.
_PLACING = 60  # It finds its patch.
_LOAD = 3  # It loads or stores a vector. Symbolic sizes double this, and the cost of finding the patch.
_INPUT = 1.4  # It widens a half-precision element.
_PRODUCT = 0.7  # It multiplies and adds. This counts for less than one, since it overlaps well with the loads.
_OUTPUT = 1.0  # It narrows a result, and runs typical fused consumers.
_REPETITION = 8  # It starts another turn of a loop.
_SUM = 2.6  # It stores one sum of a weight gradient. Each halving of the slots takes half as many again.
# The lines of the L1 cache that an access touches count with these factors.
_INPUT_LINES = 0.5
_WEIGHT_LINES = 0.5
_OUTPUT_LINES = 2.0
_SPLIT_LINES = 0.3  # A stretch of memory touches this many more lines than it fills.
_REREAD = 0.05  # An input that a neighbouring thread has read costs this share of a read from memory.
_SHARED_READ = 0.4  # One that another program has read comes from the L2 cache, and costs this share.
_PART_BYTES = 8  # A sum of a weight gradient is written and read again, which costs as much as this many bytes.
_LOADS_IN_FLIGHT = 64  # A thread waits once for this many loads.
# A thread has a fixed number of registers, some for each sum, and some for each load that the compiler starts early.
_FIXED_REGISTERS = 24
_SUM_REGISTERS = 1.4
_LOAD_REGISTERS = 0.1


class Work(NamedTuple):
    """What a thread does along one axis, in one repetition of its code."""

    items: int
    outputs: int
    inputs: int
    loads: int
    tile: int  # A line of loads along this axis takes a tile with this many steps.
    taps: int
    products: int
    repeats: int
    advance: int  # The next thread's inputs lie this far on.
    output_chunk: int


def work_of(shape: DepthwiseShape, stretch: Stretch, chunk: int) -> Work:
    blocks = [block for block in stretch.blocks if block.products]
    positions = blocks[0].positions if blocks else [0]
    return Work(
        items=max(hint(stretch.items), 1),
        outputs=len(stretch.outputs),
        inputs=len(positions),
        loads=len({each // chunk for each in positions}),
        tile=ceil_pow2(len(load_starts(positions, chunk))),
        taps=max((len(block.taps) for block in blocks), default=1),
        products=max((len(block.products) for block in blocks), default=1),
        repeats=max(sum(block.repeats for block in blocks), 1),
        advance=int(stretch.origin(stretch.length)) if stretch.spacing == 1 else 1,
        output_chunk=shape.output_chunk(stretch),
    )


@dataclass
class Costs:
    """Estimates the kernels in which each thread does ``work`` along the axes."""

    shape: DepthwiseShape
    plan: DepthwisePlan
    work: Sequence[Work]

    def __post_init__(self) -> None:
        self._patch = Work(*map(math.prod, zip(*self.work)))
        self._words = self.plan.lanes * max(self.shape.itemsize // 4, 1)
        self._widening = self.plan.lanes * _INPUT * (self.shape.itemsize < 4)
        self._addressing = 1 if self.shape.is_static else 2
        self._output_accesses = self._patch.outputs / self.work[-1].output_chunk
        self._output_lines = self._output_accesses * self._lines(self.work[-1].outputs)

    @property
    def patches(self) -> int:
        """How many patches each channel has."""
        return self.shape.example_batch * self._patch.items

    def of_filter(self) -> Estimate:
        shape, plan, patch = self.shape, self.plan, self._patch
        repeats, threads = patch.repeats * shape.group_inputs, self.patches * shape.channels // plan.lanes
        if plan.transposes_weights:
            weighing, weight_lines = 1.0, float(self._words)
        else:
            channels = min(plan.columns, WARP) if shape.channels_last else WARP / min(patch.items, WARP)
            distance = plan.lanes * patch.taps * repeats * shape.itemsize
            weighing = plan.lanes + self._widening
            weight_lines = plan.lanes * max(channels * min(distance / LINE_BYTES, 1), 1)
        body = self._reading + patch.taps * weighing + patch.products * self._words * _PRODUCT
        storing = patch.outputs * plan.lanes * _OUTPUT + self._output_accesses * _LOAD * self._addressing
        return Estimate(
            threads=threads,
            instructions=_PLACING * self._addressing + repeats * (body + _REPETITION) + storing,
            lines=repeats * (self._input_lines + patch.taps * weight_lines * _WEIGHT_LINES)
            + self._output_lines * _OUTPUT_LINES,
            memory_bytes=self._bytes(threads * repeats),
            registers=self._registers(patch.outputs),
            waits=repeats * math.ceil(self._loads / _LOADS_IN_FLIGHT),
            build=self._build,
        )

    def of_weight_gradient(self, parts: int) -> Estimate:
        shape, plan, patch = self.shape, self.plan, self._patch
        slots, sums = plan.threads // plan.columns, ceil_pow2(patch.taps + 1) * self._words
        iterations = math.ceil(self.patches / (slots * parts))
        programs = parts * patch.repeats * math.ceil(shape.channels / (plan.lanes * plan.columns))
        grads = self._output_accesses * _LOAD * self._addressing + patch.outputs * (self._words + self._widening)
        products = patch.products * self._words * _PRODUCT
        body = _PLACING * self._addressing + self._reading + grads + products
        return Estimate(
            threads=programs * plan.threads,
            instructions=iterations * body + sums * _SUM * (1 + math.log2(slots) / 2),
            lines=iterations * (self._input_lines + self._output_lines * _INPUT_LINES),
            memory_bytes=self._bytes(programs * plan.threads * iterations)
            + shape.example_bytes * (patch.repeats - 1) * _SHARED_READ
            + _PART_BYTES * programs * plan.columns * sums,
            registers=self._registers(patch.taps + patch.outputs / 2),
            waits=iterations * math.ceil((self._loads + self._output_accesses) / _LOADS_IN_FLIGHT),
            build=self._build,
        )

    @property
    def _loads(self) -> int:
        is_gathered = self.shape.group_inputs * self.shape.group_outputs > 1
        return self._patch.loads * self.shape.producer.accesses * (self.plan.lanes if is_gathered else 1)

    @property
    def _reading(self) -> float:
        computing = self._widening + self._words * self.shape.producer.operations
        return self._loads * _LOAD * self._addressing + self._patch.inputs * computing

    @property
    def _input_lines(self) -> float:
        return self._loads * self._lines(self.work[-1].advance) * _INPUT_LINES

    def _lines(self, distance: int) -> float:
        """Returns how many lines one access of a warp touches, if its threads lie ``distance`` apart along a row."""
        plan, is_last = self.plan, self.shape.channels_last
        together, gap = (plan.columns, plan.lanes) if is_last else (self.work[-1].items, distance)
        together = min(together, WARP)
        return WARP / together * min(_SPLIT_LINES + together * gap * self.shape.itemsize / LINE_BYTES, together)

    def _bytes(self, boxes: int) -> float:
        """Returns the traffic to memory, if the threads load ``boxes`` boxes of inputs in all."""
        loaded = boxes * self._loads * self.plan.lanes * self.plan.chunk * self.shape.itemsize
        return self.shape.example_bytes + _REREAD * loaded

    def _registers(self, sums: float) -> float:
        loaded = self._loads * math.ceil(self.plan.lanes * self.plan.chunk * self.shape.itemsize / 4)
        return _FIXED_REGISTERS + sums * self._words * _SUM_REGISTERS + loaded * _LOAD_REGISTERS

    @property
    def _build(self) -> BuildCost:
        line, taps = self.work[line_axis([each.tile for each in self.work])], max(each.taps for each in self.work)
        lines = self._patch.loads // line.loads
        values = lines * line.tile * self.plan.chunk + 2 * self._patch.taps
        return BuildCost(lines + self._patch.taps // taps, self._patch.products + values)
