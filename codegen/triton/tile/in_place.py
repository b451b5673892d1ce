"""Lets a tile kernel write its result over an input, as Inductor's own kernels do and its templates do not."""

from collections.abc import Sequence

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import V


def overwrite_dead_input(node: SchedulerNode, epilogue: Sequence[SchedulerNode], source: ir.Pointwise) -> None:
    """Offers Inductor the buffers that ``source`` reads at the output's own offsets. It reuses one that is dead."""
    (output,) = node.get_outputs()
    accesses = dependencies.extract_read_writes(source.make_loader(), source.get_size())
    offset = sympy_dot(accesses.range_vars or [], output.node.get_stride())
    out_of_step = {
        dep.name
        for dep in accesses.reads
        if not isinstance(dep, dependencies.MemoryDep) or sympy.expand(dep.index - offset) != 0
    }
    for dep in accesses.reads:
        buffer = node.scheduler.name_to_buf.get(dep.name)
        if buffer and dep.name not in out_of_step:
            for user in buffer.users:
                user.can_inplace |= user.node is node
    node.decide_inplace_update()
    if V.kernel.inplace_update_buffers:
        for each in epilogue:
            each.decide_inplace_update()
