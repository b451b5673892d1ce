"""The IR node of a tile kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import dependencies, ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from inductor_ext._core.blame import blaming
from inductor_ext.codegen.common.operations import ExtraOutput
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram


class TileBuffer(ir.TemplateBuffer):
    """A template with one or more dense outputs of one shape, whose inputs are inlined expressions.

    Inlining fuses any producer. Stock's prologue fusion would take only a node that has one user and is read once.
    """

    def __init__(self, program: TileProgram, layouts: Sequence[ir.FixedLayout], order: Sequence[int]) -> None:
        super().__init__(layouts[0], [], self._make_kernel)
        self.program = program
        self._order = order
        self._lowered = V.graph.current_node
        self._extra_outputs = [ExtraOutput(self, layout) for layout in layouts[1:]]

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self._extra_outputs]

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        # The writes are described as flat, so a consumer fuses exactly when it walks the output in memory order.
        def write(index: Sequence[sympy.Expr]) -> None:
            for output in self.get_outputs():
                ops.store(output.get_name(), sympy_dot(index, ir.FlexibleLayout.contiguous_strides(sizes)), "unused")

        sizes = [self.get_size()[dim] for dim in self._order]
        # The scheduler compares sizes by their form. Where it merges loops late, it multiplies a product of sums out in
        # its own way, so we leave such sizes unmerged.
        sizes = sizes if not normalize and any(size.is_Add for size in sizes) else [sympy.expand(sympy_product(sizes))]
        accesses = dependencies.extract_read_writes(write, sizes, normalize=normalize)
        for source in self.program.sources:
            accesses.reads |= OrderedSet(dependencies.StarDep(name) for name in source.get_read_names())
        return accesses

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        symbols = self.get_layout().get_free_symbol_uses(unbacked_only)
        return symbols.union(*(source.get_free_symbol_uses(unbacked_only) for source in self.program.sources))

    def _make_kernel(self, node: ir.Buffer, hint_override: int | None = None) -> tuple[TileKernel, Callable[[], Any]]:
        kernel = TileKernel(self.program, self.get_outputs())
        return kernel, blaming(self._lowered.target, self._lowered.stack_trace)(kernel.render_program)


def launch(
    program: TileProgram, size: Sequence[sympy.Expr], order: Sequence[int], dtypes: Sequence[torch.dtype]
) -> list[ir.TensorBox]:
    """Adds ``program`` to the graph. Its outputs are dense, with their dimensions in ``order``, slowest first."""
    device = program.sources[0].get_device_or_error()
    strides = ir.FlexibleLayout.fill_ordered(size, order[::-1])
    buffer = TileBuffer(program, [ir.FixedLayout(device, dtype, size, strides) for dtype in dtypes], order)
    return [ir.TensorBox.create(output) for output in buffer.get_outputs()]
