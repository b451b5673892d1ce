"""Chooses the mapping of a kernel for SYCL's CPU device."""

import math
from collections.abc import Sequence

from torch._inductor.scheduler import SchedulerNode

from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping, Owner
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.clike.strides import lanes_suit_the_loop
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import SUB_GROUP

_ENOUGH_GROUPS = 8  # This many work-groups keep a CPU busy.


def cpu_mapping(space: Space, nodes: Sequence[SchedulerNode]) -> Mapping:
    """A CPU runs a whole work-group on one thread, so no row gets more than a sub-group."""
    if not space.loop_dims or not lanes_suit_the_loop(space, nodes, SUB_GROUP):
        return _one_item_per_row([hint(size) for size in space.row_dims.values()])
    rows_in_a_group = min(max(hint(space.rows) // _ENOUGH_GROUPS, 1), GROUP_ITEMS // SUB_GROUP)
    return Mapping(Owner.SUB_GROUP, (rows_in_a_group, SUB_GROUP))


def _one_item_per_row(sizes: Sequence[int]) -> Mapping:
    fast_dims = min(1, len(sizes))
    while fast_dims < len(sizes) and _idle_share(math.prod(sizes[-fast_dims:])) > 0.5:
        fast_dims += 1
    fast = max(math.prod(sizes[-fast_dims:]), 1)
    items = min(max(math.prod(sizes) // _ENOUGH_GROUPS, SUB_GROUP), GROUP_ITEMS)
    width = SUB_GROUP * math.ceil(fast / math.ceil(fast / items) / SUB_GROUP)
    return Mapping(Owner.ITEM, (max(min(items // width, math.prod(sizes) // fast), 1), width), fast_dims)


def _idle_share(length: int) -> float:
    return 1 - length / (SUB_GROUP * max(math.ceil(length / SUB_GROUP), 1))
