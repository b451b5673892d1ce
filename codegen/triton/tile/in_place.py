"""Lets a tile kernel write its result over an input, as Inductor's own kernels do and its templates do not."""

from collections.abc import Sequence

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import V

from inductor_ext.codegen.triton.tile.loads import plain_index


def overwrite_dead_input(
    node: SchedulerNode, epilogue: Sequence[SchedulerNode], sources: Sequence[ir.Pointwise]
) -> None:
    """Offers Inductor the buffers that ``sources`` read at the output's own offsets. It reuses one that is dead."""
    strides = node.get_outputs()[0].node.get_stride()
    is_in_step: dict[str, bool] = {}
    for source in sources:
        accesses = dependencies.extract_read_writes(source.make_loader(), source.get_size())
        offset = sympy_dot(accesses.range_vars or [], strides)
        for dep in accesses.reads:
            matches = isinstance(dep, dependencies.MemoryDep) and sympy.expand(plain_index(dep) - offset) == 0
            is_in_step[dep.name] = is_in_step.get(dep.name, True) and matches
    for name in filter(is_in_step.get, is_in_step):
        # A donated buffer is a saved tensor that the backward may overwrite.
        buffer = node.scheduler.name_to_donated_buffer.get(name) or node.scheduler.name_to_buf.get(name)
        for user in buffer.users if buffer else ():
            user.can_inplace |= user.node is node
    node.decide_inplace_update()
    if V.kernel.inplace_update_buffers:
        for each in epilogue:
            each.decide_inplace_update()
