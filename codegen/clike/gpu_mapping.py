"""Chooses the mapping of a kernel for a GPU, in either dialect. The numbers were tuned on an H100, through Vulkan."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping, Owner
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.clike.strides import lanes_suit_the_loop, main_strides, rows_are_adjacent
from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint, is_multiple
from inductor_ext.codegen.common.target import HELD_ELEMENTS, WorkGroupTarget

_BUSY_ITEMS = 1 << 16  # This many work-items keep a large GPU busy.
# A lane takes between these numbers of elements. With fewer, merging the lanes would take longer than their work.
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 8, 64
LONGEST_SHARE = 8192  # A lane takes more elements than this only if its row has a whole work-group.
_SECTOR_LANES = 16  # This many neighbours fill a sector of memory, even in half precision.
_COLUMN_LANES = 32  # With up to this many lanes for each column, a work-group still reads whole sectors.
_FEWEST_PARTS = 8  # Fewer parts of a row would not make up for the second kernel that adds them.
_QUAD = 4  # A vector holds this many elements of four bytes.
_FEW_LOADS = 16  # A transposing kernel with more loads is a long filter, whose taps have to share them.


def gpu_mapping(space: Space, nodes: Sequence[SchedulerNode], target: WorkGroupTarget) -> Mapping:
    has_vectors = target.computes_in_vectors and bool(space.row_dims)
    if not space.loop_dims:
        return _pointwise_vectors(space, nodes) if has_vectors else flat_mapping(space, 1)
    wanted, interleaves = _wanted_lanes(space, nodes, target)
    if wanted <= 1:
        suits_vectors = has_vectors and hint(space.rows) >= _BUSY_ITEMS * _QUAD and rows_are_adjacent(space, nodes)
        return flat_mapping(space, _QUAD if suits_vectors and is_multiple([*space.row_dims.values()][-1], _QUAD) else 1)
    lanes = max(count for count in target.lane_counts if count <= ceil_pow2(wanted))
    owner = Owner.WORK_GROUP if lanes == GROUP_ITEMS else Owner.SUB_GROUP
    return Mapping(owner, (GROUP_ITEMS // lanes, lanes), interleaves=interleaves)


def flat_mapping(space: Space, vector: int) -> Mapping:
    """Gives each work-item its own rows, all on the fast axis. That costs divisions, but leaves no lane idle."""
    return Mapping(Owner.ITEM, (1, GROUP_ITEMS), len(space.row_dims), vector)


def gpu_splits(rows: int, length: int) -> int:
    """Returns into how many parts to cut rows that are long, and too few for their work-groups to fill a GPU."""
    parts = min(_BUSY_ITEMS // (GROUP_ITEMS * max(rows, 1)), length // (GROUP_ITEMS * _FEWEST_ELEMENTS))
    return floor_pow2(parts) if parts >= _FEWEST_PARTS else 1


def _wanted_lanes(space: Space, nodes: Sequence[SchedulerNode], target: WorkGroupTarget) -> tuple[int, bool]:
    """Returns about how many lanes should share a row, and whether the lanes of neighbouring rows should interleave."""
    rows, length, width = max(hint(space.rows), 1), hint(space.length), hint([*space.loop_dims.values()][-1])
    # A kernel with several passes keeps its row in registers and stores it too, so its lanes take fewer elements.
    has_passes = _has_several_passes(space, nodes)
    fewest, most = (_FEWEST_ELEMENTS // 2, HELD_ELEMENTS) if has_passes else (_FEWEST_ELEMENTS, _MOST_ELEMENTS)
    to_fill_the_device, to_share_the_row = min(_BUSY_ITEMS // rows, length // fewest), math.ceil(length / most)
    if lanes_suit_the_loop(space, nodes, max(target.lane_counts[0], fewest)):
        to_read_whole_sectors = min(_SECTOR_LANES, width // fewest)
        return max(to_fill_the_device, to_share_the_row, to_read_whole_sectors, target.lane_counts[0]), False
    if not target.can_interleave_rows:
        return 1, False
    wanted = max(to_fill_the_device, to_share_the_row * has_passes)
    allowed = max(_COLUMN_LANES, GROUP_ITEMS // ceil_pow2(rows))
    return max(min(wanted, allowed), math.ceil(length / LONGEST_SHARE)), True


def _has_several_passes(space: Space, nodes: Sequence[SchedulerNode]) -> bool:
    reductions = {node.get_name() for node in nodes if node.is_reduction()}
    return any(space.is_in_loop(node) and reductions & set(node.ancestors) for node in nodes)


def _pointwise_vectors(space: Space, nodes: Sequence[SchedulerNode]) -> Mapping:
    """Gives each work-item a vector: four elements, or eight halves if the loads are adjacent too."""
    variables, sizes = list(space.row_dims), list(space.row_dims.values())
    own = {name for node in nodes for name in node.get_buffer_names()}
    stores = main_strides(space, nodes[-1:], MemoryUsageType.STORE, variables)
    loads = main_strides(space, nodes, MemoryUsageType.LOAD, variables, ignored=own)
    widest = _QUAD * (2 if V.graph.get_dtype(nodes[-1].get_outputs()[0].get_name()) == torch.float16 else 1)
    if 1 in stores and 1 in loads and loads[stores.index(1)] >= _SECTOR_LANES:
        dims = stores.index(1), loads.index(1)
        if min(hint(sizes[dim]) for dim in dims) >= _SECTOR_LANES:
            # Vectors along the stores let a filter's taps share loads, but are stored one by one if they are not whole.
            has_few_loads = sum(node._body.op_counts["load"] for node in nodes) <= _FEW_LOADS
            along, across = sorted(dims, key=lambda dim: has_few_loads and not is_multiple(sizes[dim], _QUAD))
            vector = widest if is_multiple(sizes[along], widest) else _QUAD
            return replace(flat_mapping(space, vector), transposes=(along, across))
    return flat_mapping(space, widest if loads[-1:] == [1] else _QUAD)
