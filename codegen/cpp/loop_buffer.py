"""The IR node of a call to a function in one of this folder's headers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import config, dependencies, ir
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from inductor_ext._bins import Axis
from inductor_ext.codegen.operations import ExtraOutput

_INCLUDES = ("torch/csrc/inductor/cpp_prefix.h", "c10/util/bit_cast.h", "array", "cstring", "functional", "numeric")


@dataclass(frozen=True)
class PoolLoop:
    """The fields after the first two are those of ``Shape`` in ``bins.hpp``."""

    header: str
    function: str
    planes: sympy.Expr
    axes: Sequence[Axis]
    channels: sympy.Expr


class LoopBuffer(ir.CppTemplateBuffer):
    """Its operands are dense, and an output that nothing reads is passed as null. Nothing fuses with it."""

    def __init__(self, loop: PoolLoop, inputs: Sequence[ir.IRNode], layouts: Sequence[ir.FixedLayout]) -> None:
        ir.TemplateBuffer.__init__(self, layouts[0], inputs, self._make_kernel)
        self._loop = loop
        self._extra_outputs = [ExtraOutput(self, layout) for layout in layouts[1:]]

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self._extra_outputs]

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        def whole(buffers: Sequence[Any]) -> OrderedSet[dependencies.Dep]:
            return OrderedSet(dependencies.StarDep(buffer.get_name()) for buffer in buffers)

        return dependencies.ReadWrites(whole(self.inputs), whole(self.get_outputs()), OrderedSet())

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        operands: list[Any] = [self, *self.inputs]
        return OrderedSet().union(*(each.get_layout().get_free_symbol_uses(unbacked_only) for each in operands))

    def _make_kernel(self, node: ir.Buffer, **unused: Any) -> tuple[CppTemplateKernel, Callable[[], str]]:
        kernel = CppTemplateKernel(str(Placeholder.KERNEL_NAME), num_threads=1)
        return kernel, functools.partial(self._render, kernel)

    def _render(self, kernel: CppTemplateKernel) -> str:
        def spelled(size: sympy.Expr | int) -> str:
            return cexpr_index(kernel.rename_indexing(sympy.sympify(size)))

        loop, one = self._loop, Axis(sympy.S.One, sympy.S.One)
        axes = [f"{{{spelled(axis.size)}, {spelled(axis.bins)}}}" for axis in [one, one, *loop.axes][-3:]]
        shape = ", ".join([spelled(loop.planes), *axes, spelled(loop.channels)])
        inputs: Sequence[Any] = self.inputs
        pointers = [f"{kernel.args.input(x.get_name())} + {spelled(x.get_layout().offset)}" for x in inputs]
        for name in (output.get_name() for output in self.get_outputs()):
            pointers.append("{}" if name in V.graph.removed_buffers else kernel.args.output(name))
        is_fixed = config.cpp.threads >= 1 and not config.cpp.dynamic_threads
        threads = config.cpp.threads if is_fixed else "omp_get_max_threads()"
        # The text of the headers makes the generated code, and a package, stand alone.
        lines = [
            *(f"#include <{name}>" for name in _INCLUDES),
            *((Path(__file__).parent / name).read_text() for name in ("bins.hpp", loop.header)),
            f'extern "C" void {kernel.kernel_name}({", ".join(kernel.args.cpp_argdefs()[0])}) {{',
            "    using namespace inductor_ext;",
            f"    {loop.function}(Shape{{{shape}}}, {threads}, {', '.join(pointers)});",
            "}",
        ]
        return "\n".join(lines)


def launch(
    loop: PoolLoop,
    inputs: Sequence[ir.IRNode],
    size: Sequence[sympy.Expr],
    order: Sequence[int],
    dtypes: Sequence[torch.dtype],
) -> list[ir.TensorBox]:
    """Adds ``loop`` to the graph. All its operands have their dimensions in ``order``, slowest first."""

    def strides(size: Sequence[sympy.Expr]) -> Sequence[Any]:
        return ir.FlexibleLayout.fill_ordered(size, order[::-1])

    dense = [ir.ExternKernel.require_exact_strides(x, strides(x.get_size())) for x in inputs]
    layouts = [ir.FixedLayout(inputs[0].get_device_or_error(), dtype, size, strides(size)) for dtype in dtypes]
    return [ir.TensorBox.create(output) for output in LoopBuffer(loop, dense, layouts).get_outputs()]
