"""Takes over, in one scheduler, the nodes that can be SYCL kernels. The device's stock generator keeps the rest."""

import functools
from collections.abc import Sequence
from typing import Any

from torch._inductor.scheduler import BaseSchedulerNode, BaseScheduling, FusedSchedulerNode, SchedulerNode
from torch._inductor.utils import get_fused_kernel_name, get_kernel_metadata
from torch._inductor.virtualized import V

from inductor_ext._core import decisions
from inductor_ext._core.compat import reference_machine
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.target import target_of
from inductor_ext.codegen.sycl import scalars, toolchain
from inductor_ext.codegen.sycl.coverage import why_not_sycl
from inductor_ext.codegen.sycl.kernel import SyclKernel
from inductor_ext.codegen.sycl.space import extent, follow_softmax, members, product

_NAME = "__name__"
_PROGRAM = f"""
from inductor_ext.codegen.sycl import host_math as {scalars.MODULE}
from inductor_ext.codegen.sycl.runtime import Program
sycl_program = Program()
"""


def claim_nodes(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Hands the nodes to our scheduling. Only this scheduler's backends change, so other compiles are not affected."""
    claimed: set[str] = set()
    for node in nodes:
        device = node.get_device()
        if device is None or not members(node):
            continue
        if not target_of(device).uses_sycl_scheduling:
            reason: str | None = "SYCL runs on CPU and XPU tensors only"
        else:
            reason = why_not_sycl(node) if isinstance(node, SchedulerNode) else "it is a foreach op"
        name = get_fused_kernel_name(node.get_nodes(), "original_aten").removeprefix("fused_")
        if reason:
            decisions.record_kernel(name, device, Choice.STOCK, reason)
            continue
        # A missing tool is reported at compile time, and not at the first launch.
        if not reference_machine.is_in_use():
            toolchain.cpu_queue() if device.type == "cpu" else toolchain.host()
        claimed.add(node.get_name())
        follow_softmax(members(node)[0])
        stock = node.scheduler.get_backend(device)
        if not isinstance(stock, SyclScheduling):
            node.scheduler.backends[device] = _on_top_of(stock.__class__)(node.scheduler, claimed)  # type: ignore[arg-type]
    return nodes


@functools.cache
def _on_top_of(stock: Any) -> Any:
    return type(f"Sycl{stock.__name__}", (SyclScheduling, stock), {})


class SyclScheduling(BaseScheduling):
    def __init__(self, scheduler: Any, claimed: set[str]) -> None:
        super().__init__(scheduler)
        self._claimed = claimed

    def _is_ours(self, node: BaseSchedulerNode) -> bool:
        return node.get_nodes()[0].get_name() in self._claimed

    def can_fuse_vertical(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        if self._is_ours(node1) or self._is_ours(node2):
            return self._share_a_space(node1, node2)
        return super().can_fuse_vertical(node1, node2)

    def can_fuse_horizontal(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        if self._is_ours(node1) or self._is_ours(node2):
            return self._share_a_space(node1, node2)
        return super().can_fuse_horizontal(node1, node2)

    def _share_a_space(self, *nodes: BaseSchedulerNode) -> bool:
        if not all(map(self._is_ours, nodes)):
            return False
        other, lead = sorted(nodes, key=lambda node: node.is_reduction())
        rows, length = extent(members(lead))
        fitting = [(rows, length)] if other.is_reduction() else [(rows, 1), (product([rows, length]), 1)]
        return extent(members(other)) in fitting

    def fuse(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> FusedSchedulerNode:
        return FusedSchedulerNode.fuse(node1, node2) if self._is_ours(node1) else super().fuse(node1, node2)

    def get_fusion_pair_priority(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> int:
        return 0 if self._is_ours(node1) else super().get_fusion_pair_priority(node1, node2)

    def codegen_node(self, node: FusedSchedulerNode | SchedulerNode) -> None:
        if not self._is_ours(node):
            super().codegen_node(node)
            return
        self.flush()  # The C++ generator holds its calls back, and they have to come before ours.
        nodes, device = members(node), node.get_device()
        assert device is not None
        kernel = SyclKernel(nodes, device)
        with V.set_kernel_handler(kernel):
            name = _define(kernel, nodes)
            for each in nodes:
                each.mark_run()
            kernel.call_kernel(name)
        decisions.record_kernel(name, device, Choice.SYCL, f"one {kernel.grid.mapping.owner.value} suits its layout")
        V.graph.removed_buffers |= kernel.removed_buffers
        V.graph.inplaced_to_remove |= kernel.inplaced_to_remove
        self.free_buffers_in_scheduler()


def _define(kernel: SyclKernel, nodes: Sequence[SchedulerNode]) -> str:
    wrapper, source = V.graph.wrapper_code, kernel.source(_NAME)
    key = source + repr(kernel.body.errors)
    if _PROGRAM not in wrapper.src_to_kernel:  # Subgraphs share this table, and so they share the program.
        wrapper.src_to_kernel[_PROGRAM] = "sycl_program"
        _root(wrapper).header.splice(_PROGRAM)
    if key not in wrapper.src_to_kernel:
        name = f"sycl_{get_fused_kernel_name(nodes, 'original_aten')}_{wrapper.next_kernel_suffix()}"
        wrapper.src_to_kernel[key] = name
        errors = f", {kernel.body.errors}" if kernel.body.errors else ""
        definition = f"sycl_program.add({name!r}, r'''\n{source.replace(_NAME, name)}'''{errors})"
        wrapper.define_kernel(name, definition, get_kernel_metadata(nodes, wrapper)[0], gpu=False)
    return wrapper.src_to_kernel[key]


def _root(wrapper: Any) -> Any:
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    return wrapper
