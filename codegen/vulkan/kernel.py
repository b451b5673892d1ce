"""The source of a shader, and the wrapper's call of it."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.clamps import ClampHandler
from inductor_ext.codegen.clike.gpu_mapping import LONGEST_SHARE, flat_mapping, gpu_mapping
from inductor_ext.codegen.clike.kernel import CLikeKernel
from inductor_ext.codegen.clike.mapping import GROUP_ITEMS, Mapping
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import VulkanTarget
from inductor_ext.codegen.vulkan.bindings import Binding, Bindings
from inductor_ext.codegen.vulkan.body import VulkanBody
from inductor_ext.codegen.vulkan.device import Limits
from inductor_ext.codegen.vulkan.dialect import WGSL
from inductor_ext.codegen.vulkan.grid import VulkanGrid
from inductor_ext.codegen.vulkan.homes import home_of
from inductor_ext.codegen.vulkan.loops import braces
from inductor_ext.codegen.vulkan.transfers import CALL, Transfers

TARGET = VulkanTarget(torch.device("cpu"))
# A shader with more functions such as ``exp`` is limited by arithmetic. Vectors would only multiply its build time.
_MOST_FUNCTIONS = 12
_ENTRY = f"""@compute @workgroup_size({GROUP_ITEMS})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) extent: vec3<u32>,
    @builtin(local_invocation_index) item: u32,
)"""


class Shader(CLikeKernel):
    grid: VulkanGrid
    body: VulkanBody

    def __init__(self, nodes: Sequence[SchedulerNode], limits: Limits, transfers: Transfers) -> None:
        super().__init__()
        space, self._transfers = Space(nodes), transfers
        self._bindings = Bindings(nodes, limits.tensors)
        self._bound: list[Binding] = []
        self.grid = VulkanGrid(self, space, self._mapping(space, nodes), TARGET)
        self.body = VulkanBody(self, self.grid, self._bindings)
        self.write(nodes)
        if limits.cuts_loops_short:  # The graph is compiled again for a row that these lanes might not finish.
            V.graph.sizevars.evaluate_expr(sympy.Le(self.grid.trips, max(hint(self.grid.trips), LONGEST_SHARE)))

    def _mapping(self, space: Space, nodes: Sequence[SchedulerNode]) -> Mapping:
        mapping = gpu_mapping(space, nodes, TARGET)
        functions = sum(count for node in nodes for op, count in node._body.op_counts.items() if op in WGSL.float_ops)
        return flat_mapping(space, 1) if mapping.vector > 1 and functions > _MOST_FUNCTIONS else mapping

    @property
    def groups(self) -> sympy.Expr:
        return self.grid.groups

    def _write_node(self, node: SchedulerNode) -> None:
        """Leaves out the bounds checks of clamped indices. Any check makes the host wait once more for the device."""
        with V.set_ops_handler(ClampHandler(V.get_ops_handler())):
            super()._write_node(node)

    def set_flag_if(self, failed: Any, flags: str, slot: str, offender: Any, is_float: bool) -> None:
        self.args.input(flags)
        word = f"i64(bitcast<i32>({offender}))" if is_float else f"i64({offender})"
        flag = f"{self._bindings.variable(home_of(flags))}[u32{slot}]"
        self.body.write_effect(WGSL.cast(failed, torch.bool), f"{flag} = {word};")

    def _placed_statements(self) -> IndentedBuffer:
        code = IndentedBuffer()
        code.splice(self.head)
        code.splice(self.body.code)
        code.writelines(self.grid.vectors.closing)
        return code

    def _functions(self) -> dict[str, IndentedBuffer]:
        """Returns the statements of each function, by its signature. The one under an empty key is the entry point."""
        return {"": self._placed_statements()}

    def _globals(self) -> list[str]:
        return []

    def source(self, name: str) -> str:
        self.grid.guard_int32()
        functions, integers = IndentedBuffer(), self.integer_arguments()
        as_index = "widened_u32" if self.grid.needs_int64 else "i32"
        for signature, code in self._functions().items():
            statements = code.getvalue()
            with braces(functions, signature or _ENTRY):
                used = [each for each in integers if re.search(rf"(?<![.\w]){each}\b", statements)]
                functions.writelines([f"let {each} = index_t(scalars.{each});" for each in used])
                if not signature:
                    functions.writeline(f"let group = {as_index}(id.x + id.y * extent.x);")
                    functions.writeline(f"let member = natural_t({as_index}(item));")
                functions.splice(statements)
        self._bound = self._bindings.used_in(functions.getvalue())
        return "\n".join([self.heading, *self._declarations(list(integers)), *self._globals(), functions.getvalue()])

    def _declarations(self, integers: Sequence[str]) -> list[str]:
        bits = 64 if self.grid.needs_int64 else 32
        variables = ["var<uniform> scalars: Scalars;"]
        for each in self._bound:
            access = "read_write" if self._bindings.is_written(each) else "read"
            variables.append(f"var<storage, {access}> {each.variable}: array<{each.element}>;")
        variables += ["var<storage, read_write> errors: array<u32>;"] * bool(self.body.errors)
        fields = ["zero: u32", "earlier_errors: u32", *(f"{each}: i64" for each in integers)]
        return [
            *["enable f16;"] * any("f16" in each.element for each in self._bound),
            f"alias index_t = i{bits};",
            f"alias natural_t = u{bits};",
            f"const INDEX_BITS = {bits};",
            f"struct Scalars {{ {', '.join(fields)} }}",
            *(f"@group(0) @binding({number}) {variable}" for number, variable in enumerate(variables)),
        ]

    def definition(self, name: str, source: str) -> str:
        errors = f", {self.body.errors}" if self.body.errors else ""
        return f"vulkan_program.add(r'''\n{source}'''{errors})"

    def launch(self, name: str) -> None:
        homes, sizes = [each.home for each in self._bound], self.integer_arguments().values()
        written = {each.home for each in self._bound if self._bindings.is_written(each)}
        self._transfers.before_shader(homes, written, may_fail=bool(self.body.errors))
        arguments = [CALL, *map(repr, homes), *[f"sizes=[{', '.join(sizes)}]"] * bool(sizes)]
        groups = V.graph.wrapper_code.codegen_python_sizevar(self.groups)
        V.graph.wrapper_code.writeline(f"{name}({', '.join(arguments)}, groups={groups})")
