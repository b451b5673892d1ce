"""What the scheduler may fuse with our nodes."""

from typing import Any

from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

from inductor_ext.codegen.asserts.nodes import Check, KernelEffect, Trap
from inductor_ext.codegen.cpp.loop_buffer import LoopBuffer
from inductor_ext.codegen.triton.tile.buffer import TileBuffer
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost

_OWN_STEP = BuildCost(3, 20)  # about what a tile kernel itself spells out for each of its stores


class Fusion:
    """Inductor's heuristics (``V.choices``), amended for our kernels and asserts alone."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def can_fuse(self, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode, score: int) -> bool:
        if not (_can_host_effects(first, second) and _can_host_effects(second, first)):
            return False
        tile = first.get_template_node()
        if isinstance(tile, LoopBuffer):
            return False
        if isinstance(tile, TileBuffer):
            if second.is_foreach():
                return False  # stock would judge by one member, and then fuse them all, whatever their sizes
            reads = second.read_writes.reads
            if not any(dep.name in first.get_buffer_names() for dep in reads) and not _checks_input(first, second):
                return False
            if tile.program.stores_twice and any(isinstance(dep, MemoryDep) and dep.is_indirect() for dep in reads):
                return False  # a bounds check could fire on the value that is later replaced
            if tile.program.stores > 1 and not _builds_quickly(tile.program.stores, first, second):
                return False
            # Stock may see no shared data, since our write is flat and the consumer's loops are not merged yet.
            score = max(score, 1)
        return self._stock.can_fuse(scheduler, first, second, score)

    def can_fuse_horizontal(
        self, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode, score: int
    ) -> bool:
        return _checks_input(first, second) or self._stock.can_fuse_horizontal(scheduler, first, second, score)


def _builds_quickly(stores: int, *fused: BaseSchedulerNode) -> bool:
    """Whether a tile kernel can spell out the pointwise nodes among ``fused`` at each of its ``stores``."""
    nodes = [node for each in fused for node in each.get_nodes() if isinstance(node.node, ir.ComputedBuffer)]
    written = {name for each in fused for name in each.get_buffer_names()}
    loads = {dep for node in nodes for dep in node.read_writes.reads if dep.name not in written}
    operations = sum(node.node.data.inner_fn_opcount().num_ops for node in nodes)  # type: ignore[union-attr]
    return ((_OWN_STEP + ACCESS * len(loads) + BuildCost(0, operations)) * stores).is_affordable


def _can_host_effects(host: BaseSchedulerNode, guest: BaseSchedulerNode) -> bool:
    """Stock's templates write fused code in ways of their own, and its foreach kernels share their metadata."""
    effects = [node.node for node in guest.get_nodes() if isinstance(node.node, KernelEffect)]
    if not effects or not (host.is_template() or host.is_foreach()):
        return True
    tile = None if host.is_foreach() else host.get_template_node()
    has_trap = any(isinstance(effect, Trap) for effect in effects)
    return isinstance(tile, TileBuffer) and not tile.program.stores_twice and not has_trap


def _checks_input(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    """Whether ``second`` only checks what the tile kernel ``first`` reads, and so finds it in the cache."""
    if not isinstance(first.get_template_node(), TileBuffer):
        return False
    read = {dep.name for dep in first.read_writes.reads}
    return all(
        isinstance(node.node, Check) and any(dep.name in read - {node.node.flags} for dep in node.read_writes.reads)
        for node in second.get_nodes()
    )
