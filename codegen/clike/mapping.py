"""Chooses which work-items compute which elements.

Neighbouring work-items are the lanes of a vector, so they should read neighbouring elements.
"""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.common.target import HELD_ELEMENTS, SUB_GROUP, WorkGroupTarget

GROUP_ITEMS = 256  # A work-group has at most this many work-items.
# The numbers below are for GPUs, and were tuned on an H100. ``docs/vulkan.md`` says how.
_BUSY_ITEMS = 1 << 16  # This many work-items keep a large GPU busy.
_SECTOR_LANES = 16  # This many lanes of a row read a whole sector of memory at once, even in half precision.
_FEWEST_PARTS = 8  # Fewer parts of a row would not make up for the second kernel that adds them.
# A lane takes between these numbers of elements. With fewer, merging the lanes would take longer than their work.
_LANE_ELEMENTS = (8, 64)
_QUAD = 4
_FEW_LOADS = 16
_COLUMN_LANES = 32  # With this many lanes for each column, a work-group still reads whole sectors of memory.
LONGEST_SHARE = 8192  # A lane takes more elements only if its row has a whole work-group.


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
    vector: int = 1  # A work-item that owns its rows computes this many neighbouring ones.
    interleaves: bool = False  # Whether neighbouring work-items belong to neighbouring rows, and not to one row.
    # The stores and the loads may be adjacent along different row dimensions. Then this holds the number of the one
    # along which the vectors lie, and that of the other.
    transposes: tuple[int, int] | None = None

    @property
    def lanes(self) -> int:
        return 1 if self.owner is Owner.ITEM else self.group[1]


def choose_mapping(space: Space, nodes: Sequence[SchedulerNode], target: WorkGroupTarget) -> Mapping:
    if target.is_gpu:
        return _for_a_gpu(space, nodes, target)
    enough = 8  # This many work-groups keep a CPU busy. It runs each on one thread, so a row needs no whole one.
    if not space.loop_dims or not _lanes_suit_the_loop(space, nodes, SUB_GROUP):
        return _one_item_per_row([hint(size) for size in space.row_dims.values()], enough)
    return Mapping(Owner.SUB_GROUP, (min(max(hint(space.rows) // enough, 1), GROUP_ITEMS // SUB_GROUP), SUB_GROUP))


def flat_mapping(space: Space, vector: int) -> Mapping:
    """Puts all rows on the fast axis. A GPU divides cheaply, so that is better than to leave lanes idle."""
    return Mapping(Owner.ITEM, (1, GROUP_ITEMS), len(space.row_dims), vector)


def _for_a_gpu(space: Space, nodes: Sequence[SchedulerNode], target: WorkGroupTarget) -> Mapping:
    has_vectors = target.computes_in_vectors and bool(space.row_dims)
    if not space.loop_dims:
        return _pointwise_vectors(space, nodes) if has_vectors else flat_mapping(space, 1)
    rows, length, width = max(hint(space.rows), 1), hint(space.length), hint([*space.loop_dims.values()][-1])
    # A kernel with several passes keeps its row in registers. Its lanes take fewer elements, and they store too.
    has_passes = _has_several_passes(space, nodes)
    fewest, most = (_LANE_ELEMENTS[0] // 2, HELD_ELEMENTS) if has_passes else _LANE_ELEMENTS
    to_fill_the_device, to_share_the_row = min(_BUSY_ITEMS // rows, length // fewest), math.ceil(length / most)
    is_along_lanes = _lanes_suit_the_loop(space, nodes, max(target.lane_counts[0], fewest))
    if is_along_lanes:
        to_read_whole_sectors = min(_SECTOR_LANES, width // fewest)
        wanted = max(to_fill_the_device, to_share_the_row, to_read_whole_sectors, target.lane_counts[0])
    elif target.can_interleave_rows:
        wanted = max(to_fill_the_device, to_share_the_row * has_passes)
        wanted = min(wanted, max(_COLUMN_LANES, GROUP_ITEMS // ceil_pow2(rows)))
        wanted = max(wanted, math.ceil(length / LONGEST_SHARE))
    else:
        wanted = 1
    if wanted <= 1:
        suits_vectors = has_vectors and rows >= _BUSY_ITEMS * _QUAD and _rows_are_adjacent(space, nodes)
        return flat_mapping(space, _QUAD if suits_vectors and _is_whole([*space.row_dims.values()][-1], _QUAD) else 1)
    lanes = _lane_count(wanted, target.lane_counts)
    owner = Owner.WORK_GROUP if lanes == GROUP_ITEMS else Owner.SUB_GROUP
    return Mapping(owner, (GROUP_ITEMS // lanes, lanes), interleaves=not is_along_lanes)


def _pointwise_vectors(space: Space, nodes: Sequence[SchedulerNode]) -> Mapping:
    """A vector holds four elements, or eight halves where the loads are adjacent too and so can take 16 bytes."""
    variables, sizes = list(space.row_dims), list(space.row_dims.values())
    own = {name for node in nodes for name in node.get_buffer_names()}
    stores = _main_strides(space, nodes[-1:], MemoryUsageType.STORE, variables)
    loads = _main_strides(space, nodes, MemoryUsageType.LOAD, variables, ignored=own)
    widest = _QUAD * (2 if V.graph.get_dtype(nodes[-1].get_outputs()[0].get_name()) == torch.float16 else 1)
    if 1 in stores and 1 in loads and loads[stores.index(1)] >= _SECTOR_LANES:
        dims = stores.index(1), loads.index(1)
        if min(hint(sizes[dim]) for dim in dims) >= _SECTOR_LANES:
            # Vectors along the stores let a filter's taps share loads, but are stored one by one if they are not whole.
            has_few_loads = sum(node._body.op_counts["load"] for node in nodes) <= _FEW_LOADS
            along, across = sorted(dims, key=lambda dim: has_few_loads and not _is_whole(sizes[dim], _QUAD))
            vector = widest if _is_whole(sizes[along], widest) else _QUAD
            return replace(flat_mapping(space, vector), transposes=(along, across))
    return flat_mapping(space, widest if loads[-1:] == [1] else _QUAD)


def _is_whole(size: sympy.Expr, vector: int) -> bool:
    return V.graph.sizevars.statically_known_multiple_of(size, vector)


def gpu_splits(rows: int, length: int) -> int:
    """Returns into how many parts to cut rows that are long, and too few for their work-groups to fill a GPU."""
    parts = min(_BUSY_ITEMS // (GROUP_ITEMS * max(rows, 1)), length // (GROUP_ITEMS * _LANE_ELEMENTS[0]))
    return floor_pow2(parts) if parts >= _FEWEST_PARTS else 1


def _has_several_passes(space: Space, nodes: Sequence[SchedulerNode]) -> bool:
    reductions = {node.get_name() for node in nodes if node.is_reduction()}
    return any(space.is_in_loop(node) and reductions & set(node.ancestors) for node in nodes)


def _lane_count(wanted: int, possible: Sequence[int]) -> int:
    """Returns the largest possible count that does not exceed ``wanted``, once that is a power of two."""
    return max((count for count in possible if count <= ceil_pow2(wanted)), default=possible[0])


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


def _lanes_suit_the_loop(space: Space, nodes: Sequence[SchedulerNode], fewest_lanes: int) -> bool:
    """Whether the innermost loop fills the lanes, and neighbouring rows are not neighbours in memory."""
    if not space.row_dims:
        return True
    return hint([*space.loop_dims.values()][-1]) >= fewest_lanes and not _rows_are_adjacent(space, nodes)


def _rows_are_adjacent(space: Space, nodes: Sequence[SchedulerNode]) -> bool:
    reductions = [node for node in nodes if node.is_reduction()]
    return _main_strides(space, reductions, MemoryUsageType.LOAD, [*space.row_dims][-1:]) == [1]


def _main_strides(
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
