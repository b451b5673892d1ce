"""The IR node of a call to a function in one of this folder's headers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._inductor.lowering  # This import comes first, or torch's template modules import each other in a circle.
from torch._inductor import config, dependencies, ir
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.operations import ExtraOutput
from inductor_ext.codegen.common.target import Target

_INCLUDES = ("torch/csrc/inductor/cpp_prefix.h", "c10/util/bit_cast.h", "array", "cstring", "functional", "numeric")
_LARGE = 1 << 17  # On fewer elements, one more call and one more build cost more than a loop saves.


@dataclass(frozen=True)
class Loop:
    """A call of a C++ function, which takes a struct of sizes, the number of threads, the inputs and the outputs."""

    headers: Sequence[str]
    function: str
    sizes: tuple[Any, ...]  # The tuples are nested as the fields of the struct are.


def is_worth_a_loop(target: Target, size: Sequence[sympy.Expr]) -> bool:
    """Whether an op on a tensor of ``size`` can have a C++ loop, and is large enough to gain from one."""
    return math.prod(map(hint, size)) >= _LARGE and target.has_cpp_loops


class LoopBuffer(ir.CppTemplateBuffer):
    """The IR node of a loop. Nothing fuses with it. Its operands are dense, and an unused output is passed as null."""

    def __init__(self, loop: Loop, inputs: Sequence[ir.IRNode], layouts: Sequence[ir.FixedLayout]) -> None:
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
        def spelled(size: Any) -> str:
            if isinstance(size, tuple):
                return f"{{{', '.join(map(spelled, size))}}}"
            return cexpr_index(kernel.rename_indexing(sympy.sympify(size)))

        # Spelling the sizes adds their symbols to the kernel's arguments.
        loop, sizes = self._loop, spelled(self._loop.sizes)
        inputs: Sequence[Any] = self.inputs
        pointers = [f"{kernel.args.input(x.get_name())} + {spelled(x.get_layout().offset)}" for x in inputs]
        for name in (output.get_name() for output in self.get_outputs()):
            pointers.append("{}" if name in V.graph.removed_buffers else kernel.args.output(name))
        is_fixed = config.cpp.threads >= 1 and not config.cpp.dynamic_threads
        threads = config.cpp.threads if is_fixed else "omp_get_max_threads()"
        # The headers are pasted in, so that the generated code and an AOTInductor package need no file of ours.
        lines = [
            *(f"#include <{name}>" for name in _INCLUDES),
            *((Path(__file__).parent / name).read_text() for name in ("loop.hpp", *loop.headers)),
            f'extern "C" void {kernel.kernel_name}({", ".join(kernel.args.cpp_argdefs()[0])}) {{',
            "    using namespace inductor_ext;",
            f"    {loop.function}({sizes}, {threads}, {', '.join(pointers)});",
            "}",
        ]
        return "\n".join(lines)


def launch_loop(
    loop: Loop,
    inputs: Sequence[ir.IRNode],
    size: Sequence[sympy.Expr],
    order: Sequence[int],
    dtypes: Sequence[torch.dtype],
) -> list[ir.TensorBox]:
    """Adds ``loop`` to the graph, with dense operands whose dimensions lie in ``order``, slowest first."""

    def strides(size: Sequence[sympy.Expr]) -> Sequence[Any]:
        return ir.FlexibleLayout.fill_ordered(size, [dim for dim in reversed(order) if dim < len(size)])

    dense = [ir.ExternKernel.require_exact_strides(x, strides(x.get_size())) for x in inputs]
    layouts = [ir.FixedLayout(inputs[0].get_device_or_error(), dtype, size, strides(size)) for dtype in dtypes]
    return [ir.TensorBox.create(output) for output in LoopBuffer(loop, dense, layouts).get_outputs()]
