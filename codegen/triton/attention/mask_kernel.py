"""The kernel that scans the masks of an attention, so that the other kernels know which blocks to skip."""

from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.attention import Work
from inductor_ext.codegen.triton.attention.plan import AttentionPlan
from inductor_ext.codegen.triton.attention.program import AttentionProgram
from inductor_ext.codegen.triton.attention.tiles import Inputs, Lanes
from inductor_ext.codegen.triton.tile.kernel import TileKernel


class MaskScan(AttentionProgram):
    """Gives the three tensors of ``Spans``. The work's keys are the axes that the other kernel will walk."""

    def __init__(self, work: Work, inputs: Inputs, plan: AttentionPlan) -> None:
        super().__init__(work, inputs, plan)
        self.outer, self.blocks = (), [ceil_div(inputs.extent(work.rows), plan.held)]

    def write(self, k: TileKernel) -> None:
        work, shape = self.work, [self.plan.held, self.plan.walked]
        (hidden, _, unchanged), (tiles, (block,)) = work.results, self.begin(k)
        tiles = tiles.within(Lanes(k, self.inputs, work.rows, self.plan.held).at(block, 0))
        # A mask of padding is the same for all queries, so one of them stands for all.
        is_uniform = (hidden.term.axes | unchanged.term.axes).isdisjoint(work.keys)
        lanes, length = (
            Lanes(k, self.inputs, () if is_uniform else work.keys, self.plan.walked),
            k.text(self.inputs.extent(work.keys)),
        )
        stride = length if is_uniform else 1
        k.line(f"end = tl.zeros({shape}, {k.index_dtype})")
        k.line(f"first = end + {length}")
        k.line("unchanged = end")
        with k.loop(0, lanes.blocks, 1) as counter:
            across = lanes.at(k.index("number", counter), 1)
            inner, position = (
                tiles.within(across),
                k.let("column", f"{counter} * {lanes.width} + {k.arange(lanes.width, 1, 2)}"),
            )
            inside = f" & {across.inside}" if across.inside else ""
            is_visible = k.let("is_visible", f"~{inner.compute(hidden.term, shape)}{inside}")
            k.line(f"first = tl.where({is_visible}, tl.minimum(first, {position}), first)")
            k.line(f"end = tl.where({is_visible}, {position} + {stride}, end)")
            k.add_where(f"{inner.compute(unchanged.term, shape)}{inside}", "unchanged", str(stride))
        for result, function, name in zip(work.results, ("min", "max", "sum"), ("first", "end", "unchanged")):
            self.store(k, result, f"tl.{function}({name}, 1, keep_dims=True)", tiles.place)
