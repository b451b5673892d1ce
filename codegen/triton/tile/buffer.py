"""The IR node of a tile kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import dependencies, ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from inductor_ext._core.blame import blaming
from inductor_ext.codegen.common.operations import ExtraOutput
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram


class Output(NamedTuple):
    """An output of a tile kernel."""

    size: Sequence[sympy.Expr]
    order: Sequence[int]  # These are its dimensions, from the slowest in memory to the fastest.
    dtype: torch.dtype
    gap: int = 0  # This many unused elements follow each run of the fastest dimension. No consumer fuses with gaps.

    def layout(self, device: torch.device) -> ir.FixedLayout:
        padded = [extent + self.gap * (dim == self.order[-1]) for dim, extent in enumerate(self.size)]
        strides = ir.FlexibleLayout.fill_ordered(padded, self.order[::-1])
        return ir.FixedLayout(device, self.dtype, self.size, strides)


class TileBuffer(ir.TemplateBuffer):
    """A template whose inputs are inlined expressions.

    Inlining fuses any producer. Stock's prologue fusion would take only a node that has one user and is read once.
    Its main outputs have one shape, and consumers fuse with them. Each of its other outputs has a shape of its own.
    """

    def __init__(self, program: TileProgram, main: Sequence[Output], others: Sequence[Output]) -> None:
        layouts = [each.layout(program.device) for each in (*main, *others)]
        super().__init__(layouts[0], [], self._make_kernel)
        self.program = program
        self._order = main[0].order
        self._lowered = V.graph.current_node
        self._main = [self, *(ExtraOutput(self, layout) for layout in layouts[1 : len(main)])]
        self.others = [ExtraOutput(self, layout) for layout in layouts[len(main) :]]

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self._main, *self.others]

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        # The writes are described as flat, so a consumer fuses exactly when it walks the output in memory order.
        def write(index: Sequence[sympy.Expr]) -> None:
            for output in self._main:
                ops.store(output.get_name(), sympy_dot(index, ir.FlexibleLayout.contiguous_strides(sizes)), "unused")

        sizes = [self.get_size()[dim] for dim in self._order]
        # The scheduler compares sizes by their form. Where it merges loops late, it multiplies a product of sums out in
        # its own way, so we leave such sizes unmerged.
        sizes = sizes if not normalize and any(size.is_Add for size in sizes) else [sympy.expand(sympy_product(sizes))]
        accesses = dependencies.extract_read_writes(write, sizes, normalize=normalize)
        accesses.writes |= OrderedSet(dependencies.StarDep(each.get_name()) for each in self.others)
        for source in self.program.sources:
            accesses.reads |= OrderedSet(dependencies.StarDep(name) for name in source.get_read_names())
        return accesses

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        users: list[Any] = [*(each.get_layout() for each in self.get_outputs()), *self.program.sources]
        return OrderedSet(symbol for each in users for symbol in each.get_free_symbol_uses(unbacked_only))

    def _make_kernel(self, node: ir.Buffer, hint_override: int | None = None) -> tuple[TileKernel, Callable[[], Any]]:
        kernel = TileKernel(self.program, self._main, self.others)
        return kernel, blaming(self._lowered.target, self._lowered.stack_trace)(kernel.render_program)


def launch(
    program: TileProgram,
    size: Sequence[sympy.Expr],
    order: Sequence[int],
    dtypes: Sequence[torch.dtype],
    others: Sequence[Output] = (),
    gap: int = 0,
) -> list[ir.TensorBox]:
    """Adds ``program`` to the graph, and returns a main output for each of ``dtypes``, followed by the ``others``."""
    buffer = TileBuffer(program, [Output(size, order, dtype, gap) for dtype in dtypes], others)
    return [ir.TensorBox.create(output) for output in buffer.get_outputs()]
