"""Turns one group of fused nodes into one SYCL kernel: its source, and the wrapper's call of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.codegen.common import Kernel
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext._core.compat.watching import note_launch
from inductor_ext.codegen.asserts.nodes import WritesChecks
from inductor_ext.codegen.common.target import SUB_GROUP, SyclTarget
from inductor_ext.codegen.sycl import mapping
from inductor_ext.codegen.sycl.body import Body
from inductor_ext.codegen.sycl.dialect import TYPES
from inductor_ext.codegen.sycl.grid import Grid
from inductor_ext.codegen.sycl.scalars import HostScalars
from inductor_ext.codegen.sycl.space import Space


class SyclKernel(Kernel[Any], WritesChecks):
    """Its base class keeps track of the arguments, and drops the buffers that never leave the kernel."""

    overrides = object  # type: ignore[assignment]

    def __init__(self, nodes: Sequence[SchedulerNode], device: torch.device) -> None:
        super().__init__()
        space, target = Space(nodes), SyclTarget(device)
        self.grid = Grid(self, space, mapping.choose_mapping(space, nodes, target), target)
        self.body = Body(self, self.grid)
        self._head = IndentedBuffer()
        with self, V.set_ops_handler(HostScalars(self.body)):
            for node in nodes:
                node.decide_inplace_update()
            self.grid.place(self._head)
            self._write(nodes, space)

    def _write(self, nodes: Sequence[SchedulerNode], space: Space) -> None:
        in_loop: set[str] = set()
        unfinished: set[str] = set()
        for node in nodes:
            inside = space.is_in_loop(node)
            if (unfinished if inside else in_loop) & set(node.ancestors):
                self.body.end_loop()
                in_loop, unfinished = set(), set()
            if not inside:
                node.codegen(space.indices(node))
                continue
            with self.body.in_loop():
                node.codegen(space.indices(node))
            in_loop.add(node.get_name())
            if node.is_reduction():
                unfinished.add(node.get_name())
        self.body.end_loop()

    def set_flag_if(self, failed: Any, flag: str, offender: Any, is_float: bool) -> None:
        word = f"sycl::bit_cast<int32_t>({offender})" if is_float else offender
        self.body.code.writeline(f"if ({failed}) *const_cast<volatile int64_t *>({flag}) = {word};")

    def _arguments(self) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the pointers and the integers, each as a map from a declaration to the value that is passed."""
        pointers, sizes = {}, {}
        for parameter, value, _, kind in zip(*self.args.python_argdefs()):
            if not isinstance(kind, torch.dtype):
                sizes[f"int64_t {parameter.name}"] = V.graph.wrapper_code.codegen_python_sizevar(value, simplify=False)
            else:
                pointers[f"{'const ' * parameter.name.startswith('in_ptr')}{TYPES[kind]} *{parameter.name}"] = value
        return pointers, sizes | {f"int64_t {name}": value for value, name in self.grid.host_arguments.items()}

    def source(self, name: str) -> str:
        (pointers, sizes), plan, code = self._arguments(), self.grid.mapping, IndentedBuffer()
        parameters = [*pointers, *["int32_t *error"] * bool(self.body.errors), *sizes]
        code.writeline(f"// One {plan.owner.value} for each {'row' if self.grid.space.reduces else 'element'}")
        code.writeline(f"KERNEL SUB_GROUPS_OF({SUB_GROUP})")
        code.writeline(f"void {name}({', '.join(parameters)}) {{")
        with code.indent():
            code.writeline(f"using index_t = {'int64_t' if self.grid.needs_int64 else 'int32_t'};")
            code.splice(self._head)
            code.writelines(["bool ok = true;"] * bool(self.body.errors))
            code.splice(self.body.code)
        code.writeline("}")
        return code.getvalue()

    def call_kernel(self, name: str, *unused: Any) -> None:
        note_launch(name)
        pointers, sizes = self._arguments()
        items = [V.graph.wrapper_code.codegen_python_sizevar(count) for count in self.grid.items]
        arguments = [*pointers.values(), *[f"sizes=[{', '.join(sizes.values())}]"] * bool(sizes)]
        arguments += [f"items=({', '.join(items)})", f"group={self.grid.mapping.group}"]
        V.graph.wrapper_code.writeline(f"{name}({', '.join(arguments)})")
