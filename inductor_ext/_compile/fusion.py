"""Decides what the scheduler may fuse with our nodes."""

from typing import Any

import sympy
from torch._inductor import config, ir
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.utils import sympy_product

from inductor_ext._core.compat.single_objects import PART_OF_A_CAT
from inductor_ext._core.nodes import storage_of
from inductor_ext.codegen.asserts.nodes import Check, KernelEffect, OffenderCheck, OffenderTrap, Trap
from inductor_ext.codegen.cpp.loop_buffer import LoopBuffer
from inductor_ext.codegen.triton.tile.buffer import TileBuffer
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost
from inductor_ext.codegen.triton.window.kernel import WindowFold
from inductor_ext.lowerings.conv import library

_OWN_STEP = BuildCost(3, 20)  # A tile kernel's own code costs about this much for each of its stores.


class Fusion:
    """Wraps Inductor's fusion heuristics, ``V.choices``. It rules on our nodes, and on fusions that would crash."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def can_fuse(self, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode, score: int) -> bool:
        if not (_can_host_effects(first, second) and _can_host_effects(second, first)):
            return False
        # A reduction's tiles are long and narrow, so a transposed store in it would fill little of each sector.
        if (first.is_reduction() or second.is_reduction()) and any(map(_transposes_for_the_library, (first, second))):
            return False
        if not (_can_split_loops(first, second) and _can_split_loops(second, first)):
            return False
        tile = first.get_template_node()
        if isinstance(tile, LoopBuffer):
            return False
        if tile is not None and not _is_window_kernel(tile) and any(map(_fills_part_of_a_cat, second.get_nodes())):
            return False
        if isinstance(tile, TileBuffer):
            if second.is_foreach():
                # Stock would judge by one member of the foreach op, and then fuse them all, whatever their sizes.
                return False
            reads = second.read_writes.reads
            if not any(dep.name in first.get_buffer_names() for dep in reads) and not _checks_input(first, second):
                return False
            if any(dep.name == other.get_name() for dep in reads for other in tile.others):
                return False
            if tile.program.stores_twice and any(isinstance(dep, MemoryDep) and dep.is_indirect() for dep in reads):
                return False  # A bounds check could fail on the value that is later replaced.
            if tile.program.stores > 1 and not _builds_quickly(tile.program.stores, first, second):
                return False
            if tile.program.rejects_transposes and _walks_across(second):
                return False
            # Stock may see no shared data, since our write is flat and the consumer's loops are not merged yet.
            score = max(score, 1)
        return self._stock.can_fuse(scheduler, first, second, score)

    def can_fuse_horizontal(
        self, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode, score: int
    ) -> bool:
        if score and any(isinstance(node.node, (OffenderCheck, OffenderTrap)) for node in (first, second)):
            score = max(score, config.score_fusion_memory_threshold)  # To share even one index saves a launch.
        return _checks_input(first, second) or self._stock.can_fuse_horizontal(scheduler, first, second, score)


def let_window_kernels_fill_cats(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Lets the node that copies a window kernel's result into a ``cat`` fuse with that kernel."""
    results = {name for node in nodes if _is_window_kernel(node.node) for name in node.get_buffer_names()}
    for node in nodes:
        if _fills_part_of_a_cat(node) and any(dep.name in results for dep in node.read_writes.reads):
            PART_OF_A_CAT.put((node, "has_aliasing_or_mutation"), lambda stock: False)
    return nodes


def _is_window_kernel(node: ir.Operation | None) -> bool:
    return isinstance(node, TileBuffer) and isinstance(node.program, WindowFold)


def _fills_part_of_a_cat(node: BaseSchedulerNode) -> bool:
    layout = node.node.layout if isinstance(node.node, ir.ComputedBuffer) else None
    return isinstance(layout, ir.NonOwningLayout) and isinstance(storage_of(layout.view), ir.ConcatKernel)


def _walks_across(node: BaseSchedulerNode) -> bool:
    """Whether ``node`` reads or writes a buffer that is transposed against its own innermost loop."""
    return any(
        isinstance(dep, MemoryDep) and not dep.stride1_for_last_dim() for dep in node.read_writes.reads_and_writes()
    )


def _transposes_for_the_library(node: BaseSchedulerNode) -> bool:
    """Whether ``node`` gives an operand of a dense conv1d its channels last."""
    return any(
        any(map(library.is_operand, each.get_buffer_names())) and _walks_across(each) for each in node.get_nodes()
    )


def _builds_quickly(stores: int, *fused: BaseSchedulerNode) -> bool:
    """Whether a tile kernel can afford to repeat the pointwise nodes among ``fused`` at each of its ``stores``."""
    nodes = [node for each in fused for node in each.get_nodes() if isinstance(node.node, ir.ComputedBuffer)]
    written = {name for each in fused for name in each.get_buffer_names()}
    loads = {dep for node in nodes for dep in node.read_writes.reads if dep.name not in written}
    operations = sum(node.node.data.inner_fn_opcount().num_ops for node in nodes)  # type: ignore[union-attr]
    return ((_OWN_STEP + ACCESS * len(loads) + BuildCost(0, operations)) * stores).is_affordable


def _can_host_effects(host: BaseSchedulerNode, guest: BaseSchedulerNode) -> bool:
    """Whether ``host`` can take the checks and traps in ``guest``.

    Stock's templates cannot, because they write fused code in their own ways. Nor can its foreach kernels, because
    their parts share one set of metadata.
    """
    effects = [node.node for node in guest.get_nodes() if isinstance(node.node, KernelEffect)]
    if not effects or not (host.is_template() or host.is_foreach()):
        return True
    tile = None if host.is_foreach() else host.get_template_node()
    has_trap = any(isinstance(effect, Trap) for effect in effects)
    return isinstance(tile, TileBuffer) and not tile.program.stores_twice and not has_trap


def _can_split_loops(host: BaseSchedulerNode, guest: BaseSchedulerNode) -> bool:
    """Whether Inductor can spread the pointwise nodes of ``guest`` over the rows of ``host``, if that is a reduction.

    Stock asks that before it merges a node's loops. It then crashes on the merged loop, unless it can prove that a
    symbolic row has more than one element.
    """
    if not (host.is_reduction() and host.is_gpu() and all(isinstance(each, sympy.Expr) for each in host.group[1])):
        return True
    elements = sympy_product(sides := host.group[1])
    if elements.is_number or SIMDKernel.is_compatible(sides, [[elements], []]):
        return True
    spread = (node for node in guest.get_nodes() if isinstance(node, SchedulerNode) and node.group[1] == (elements, 1))
    return all(SIMDKernel.is_compatible(sides, node._body.merge_loops().sizes) for node in spread if node._body)


def _checks_input(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    """Whether ``second`` only checks what the tile kernel ``first`` reads, and so finds it in the cache."""
    if not isinstance(first.get_template_node(), TileBuffer):
        return False
    read = {dep.name for dep in first.read_writes.reads}
    return all(
        isinstance(node.node, Check) and any(dep.name in read - {node.node.flags} for dep in node.read_writes.reads)
        for node in second.get_nodes()
    )
