"""Which consumers the scheduler fuses into our kernels."""

from typing import Any

from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

from inductor_ext.codegen.triton.tile_buffer import TileBuffer


class TileFusion:
    """Inductor's heuristics (``V.choices``), amended for tile kernels alone."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def can_fuse(self, scheduler: Scheduler, first: BaseSchedulerNode, second: BaseSchedulerNode, score: int) -> bool:
        tile = first.get_template_node()
        if isinstance(tile, TileBuffer):
            reads = second.read_writes.reads
            if not any(dep.name in first.get_buffer_names() for dep in reads):
                return False
            if tile.program.stores_twice and any(isinstance(dep, MemoryDep) and dep.is_indirect() for dep in reads):
                return False  # a bounds check could fire on the value that is later replaced
            # Stock may see no shared data, since our write is flat and the consumer's loops are not merged yet.
            score = max(score, 1)
        return self._stock.can_fuse(scheduler, first, second, score)
