"""Chooses which work-items compute which elements.

Neighbouring work-items are the lanes of a vector, so they should read neighbouring elements.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import SUB_GROUP, SyclTarget
from inductor_ext.codegen.sycl.space import Space

GROUP_ITEMS = 256  # A work-group has at most this many work-items.
_LONG_ROW = 16 * GROUP_ITEMS  # From this length, a row has enough work for a whole work-group.


class Owner(enum.Enum):
    """The unit that computes one row. In a pointwise kernel, a row is one element."""

    ITEM = "work-item"
    SUB_GROUP = "sub-group"
    WORK_GROUP = "work-group"


@dataclass(frozen=True)
class Mapping:
    owner: Owner
    group: tuple[int, int]
    fast_dims: int = 0  # This many of the last row dimensions run along the fast axis of the grid.

    @property
    def lanes(self) -> int:
        return 1 if self.owner is Owner.ITEM else self.group[1]


def choose_mapping(space: Space, nodes: Sequence[SchedulerNode], target: SyclTarget) -> Mapping:
    enough = target.enough_work_groups
    rows = hint(space.rows)
    if not space.loop_dims or not _lanes_suit_the_loop(space, nodes):
        return _one_item_per_row([hint(size) for size in space.row_dims.values()], enough)
    # A CPU runs a whole work-group on one thread, so there a wider one gains nothing.
    if not target.is_host and rows < enough and hint([*space.loop_dims.values()][-1]) >= _LONG_ROW:
        return Mapping(Owner.WORK_GROUP, (1, GROUP_ITEMS))
    return Mapping(Owner.SUB_GROUP, (min(max(rows // enough, 1), GROUP_ITEMS // SUB_GROUP), SUB_GROUP))


def _one_item_per_row(sizes: Sequence[int], enough: int) -> Mapping:
    fast_dims = min(1, len(sizes))
    while fast_dims < len(sizes) and _idle_share(math.prod(sizes[-fast_dims:])) > 0.5:
        fast_dims += 1
    fast = max(math.prod(sizes[-fast_dims:]), 1)
    items = min(max(math.prod(sizes) // enough, SUB_GROUP), GROUP_ITEMS)
    width = SUB_GROUP * math.ceil(fast / math.ceil(fast / items) / SUB_GROUP)
    return Mapping(Owner.ITEM, (max(min(items // width, math.prod(sizes) // fast), 1), width), fast_dims)


def _idle_share(length: int) -> float:
    return 1 - length / (SUB_GROUP * max(math.ceil(length / SUB_GROUP), 1))


def _lanes_suit_the_loop(space: Space, nodes: Sequence[SchedulerNode]) -> bool:
    """Whether the innermost loop fills the lanes, and neighbouring rows are not neighbours in memory."""
    if not space.row_dims:
        return True
    if hint([*space.loop_dims.values()][-1]) < SUB_GROUP:
        return False
    return max(_steps(space, nodes, [*space.row_dims][-1]), default=(0, 0))[1] != 1


def _steps(space: Space, nodes: Sequence[SchedulerNode], *variables: sympy.Symbol) -> list[tuple[int, ...]]:
    """Returns, for each read of a reduction, how many dimensions it varies with and its strides along ``variables``."""
    found = []
    for node in filter(SchedulerNode.is_reduction, nodes):
        indices = node._body.indexing_from_args(space.indices(node))
        for entry in node._body.memory_usage[MemoryUsageType.LOAD]:
            index = indices[entry.index_name]
            direct = index.xreplace(dict.fromkeys(node._body.indirect_vars, sympy.S.Zero))
            strides = V.graph.sizevars.stride_hints(direct, variables, list(space.dims))
            found.append((len(direct.free_symbols & space.dims.keys()), *map(abs, strides)))
    return found
