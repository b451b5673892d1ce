"""The source of a SYCL kernel, and the wrapper's call of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.gpu_mapping import gpu_mapping
from inductor_ext.codegen.clike.kernel import CLikeKernel
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.target import SUB_GROUP, SyclTarget
from inductor_ext.codegen.sycl.body import SyclBody
from inductor_ext.codegen.sycl.cpu_mapping import cpu_mapping
from inductor_ext.codegen.sycl.dialect import TYPES
from inductor_ext.codegen.sycl.grid import SyclGrid


class SyclKernel(CLikeKernel):
    grid: SyclGrid

    def __init__(self, nodes: Sequence[SchedulerNode], device: torch.device) -> None:
        super().__init__()
        space, target = Space(nodes), SyclTarget(device)
        mapping = gpu_mapping(space, nodes, target) if target.is_gpu else cpu_mapping(space, nodes)
        self.grid = SyclGrid(self, space, mapping, target)
        self.body = SyclBody(self, self.grid)
        self.write(nodes)

    def _begin(self, nodes: Sequence[SchedulerNode]) -> None:
        for node in nodes:
            node.decide_inplace_update()
        super()._begin(nodes)

    def set_flag_if(self, failed: Any, flags: str, slot: str, offender: Any, is_float: bool) -> None:
        word = f"sycl::bit_cast<int32_t>({offender})" if is_float else offender
        flag = f"{self.args.input(flags)} + {slot}"
        self.body.code.writeline(f"if ({failed}) *const_cast<volatile int64_t *>({flag}) = {word};")

    def _pointers(self) -> dict[str, str]:
        """Returns the declaration of each pointer, with the tensor that is passed for it."""
        return {
            f"{'const ' * parameter.name.startswith('in_ptr')}{TYPES[kind]} *{parameter.name}": value
            for parameter, value, _, kind in zip(*self.args.python_argdefs())
            if isinstance(kind, torch.dtype)
        }

    def source(self, name: str) -> str:
        integers, code = [f"int64_t {each}" for each in self.integer_arguments()], IndentedBuffer()
        parameters = [*self._pointers(), *["int32_t *error"] * bool(self.body.errors), *integers]
        code.writelines(
            [self.heading, f"KERNEL SUB_GROUPS_OF({SUB_GROUP})", f"void {name}({', '.join(parameters)}) {{"]
        )
        with code.indent():
            code.writeline(f"using index_t = {'int64_t' if self.grid.needs_int64 else 'int32_t'};")
            code.splice(self.head)
            code.writelines(["bool ok = true;"] * bool(self.body.errors))
            code.splice(self.body.code)
        code.writeline("}")
        return code.getvalue()

    def definition(self, name: str, source: str) -> str:
        errors = f", {self.body.errors}" if self.body.errors else ""
        return f"sycl_program.add({name!r}, r'''\n{source}'''{errors})"

    def launch(self, name: str) -> None:
        sizes = self.integer_arguments().values()
        items = [V.graph.wrapper_code.codegen_python_sizevar(count) for count in self.grid.items]
        arguments = [*self._pointers().values(), *[f"sizes=[{', '.join(sizes)}]"] * bool(sizes)]
        arguments += [f"items=({', '.join(items)})", f"group={self.grid.mapping.group}"]
        V.graph.wrapper_code.writeline(f"{name}({', '.join(arguments)})")
