"""Finds out along which of a kernel's dimensions its loads and stores are adjacent in memory."""

from collections.abc import Collection, Sequence

import sympy
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import hint


def lanes_suit_the_loop(space: Space, nodes: Sequence[SchedulerNode], fewest_lanes: int) -> bool:
    """Whether the innermost loop fills the lanes, and neighbouring rows are not neighbours in memory."""
    if not space.row_dims:
        return True
    return hint([*space.loop_dims.values()][-1]) >= fewest_lanes and not rows_are_adjacent(space, nodes)


def rows_are_adjacent(space: Space, nodes: Sequence[SchedulerNode]) -> bool:
    reductions = [node for node in nodes if node.is_reduction()]
    return main_strides(space, reductions, MemoryUsageType.LOAD, [*space.row_dims][-1:]) == [1]


def main_strides(
    space: Space,
    nodes: Sequence[SchedulerNode],
    kind: MemoryUsageType,
    variables: Sequence[sympy.Symbol],
    ignored: Collection[str] = (),
) -> list[int]:
    """Returns the strides along ``variables`` of the access that varies with the most dimensions."""
    found: list[tuple[int, list[int]]] = [(0, [])]
    for node in nodes:
        indices = node._body.indexing_from_args(space.indices(node))
        for entry in node._body.memory_usage[kind]:
            if entry.buffer_name not in ignored:
                direct = indices[entry.index_name].xreplace(dict.fromkeys(node._body.indirect_vars, sympy.S.Zero))
                strides = V.graph.sizevars.stride_hints(direct, variables, list(space.dims))
                found.append((len(direct.free_symbols & space.dims.keys()), list(map(abs, strides))))
    return max(found)[1]
