"""Takes over, in one scheduler, the nodes that a dialect can write. The device's stock generator keeps the rest."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.scheduler import BaseSchedulerNode, BaseScheduling, FusedSchedulerNode, SchedulerNode
from torch._inductor.utils import get_fused_kernel_name, get_kernel_metadata
from torch._inductor.virtualized import V

from inductor_ext._core import decisions
from inductor_ext._core.compat.watching import note_launch, note_refusal
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.clike import coverage, scalars
from inductor_ext.codegen.clike.dialect import Dialect
from inductor_ext.codegen.clike.kernel import CLikeKernel
from inductor_ext.codegen.clike.space import extent, follow_softmax, members, product

_NAME = "__name__"


@functools.cache
def _on_top_of(ours: Any, stock: Any) -> Any:
    return type(f"{ours.__name__}And{stock.__name__}", (ours, stock), {})


class CLikeScheduling(BaseScheduling):
    dialect: Dialect
    choice: Choice
    prefix: str  # The names of its kernels begin with this word.

    def __init__(self, scheduler: Any, claimed: set[str]) -> None:
        super().__init__(scheduler)
        self._claimed = claimed

    @classmethod
    def claim_nodes(cls, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        """Hands the nodes to this class. Only their scheduler's backends change, so other compiles are not affected."""
        claimed: set[str] = set()
        for node in nodes:
            device = node.get_device()
            if device is None or not members(node):
                continue
            if reason := cls.why_not(node, device) if isinstance(node, SchedulerNode) else "it is a foreach op":
                name = get_fused_kernel_name(node.get_nodes(), "original_aten").removeprefix("fused_")
                decisions.record_kernel(name, device, Choice.STOCK, reason)
                note_refusal(
                    [origin for each in members(node) if each.node for origin in each.node.get_origins()], reason
                )
                continue
            claimed.add(node.get_name())
            follow_softmax(members(node)[0])
            stock = node.scheduler.get_backend(device)
            if not isinstance(stock, cls):
                node.scheduler.backends[device] = _on_top_of(cls, type(stock))(node.scheduler, claimed)  # type: ignore[arg-type]
        return nodes

    @classmethod
    def why_not(cls, node: SchedulerNode, device: torch.device) -> str | None:
        """Returns the reason for leaving ``node`` to the stock generator, if there is one."""
        return next(coverage.obstacles(node, cls.dialect), None)

    def preamble(self) -> str:
        """Returns the lines that a wrapper needs before it defines its first kernel."""
        raise NotImplementedError

    def kernel_of(self, nodes: Sequence[SchedulerNode], device: torch.device) -> CLikeKernel:
        raise NotImplementedError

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
        kernel = self.kernel_of(nodes, device)
        with V.set_kernel_handler(kernel):
            name = self._define(kernel, nodes)
            for each in nodes:
                each.mark_run()
            note_launch(name)
            kernel.launch(name)
        decisions.record_kernel(name, device, self.choice, kernel.reason)
        V.graph.removed_buffers |= kernel.removed_buffers
        V.graph.inplaced_to_remove |= kernel.inplaced_to_remove
        self.free_buffers_in_scheduler()

    def _define(self, kernel: CLikeKernel, nodes: Sequence[SchedulerNode]) -> str:
        """Adds ``kernel`` to the wrapper, unless an equal one is there, and returns its name."""
        wrapper, definition = V.graph.wrapper_code, kernel.definition(_NAME, kernel.source(_NAME))
        preamble = f"from inductor_ext.codegen.clike import host_math as {scalars.MODULE}\n{self.preamble()}"
        if preamble not in wrapper.src_to_kernel:  # Subgraphs share this table, and so they share the preamble.
            wrapper.src_to_kernel[preamble] = f"{self.prefix}_program"
            _root(wrapper).header.splice(preamble)
        if definition not in wrapper.src_to_kernel:
            name = f"{self.prefix}_{get_fused_kernel_name(nodes, 'original_aten')}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[definition] = name
            metadata = get_kernel_metadata(nodes, wrapper)[0]
            wrapper.define_kernel(name, definition.replace(_NAME, name), metadata, gpu=False)
        return wrapper.src_to_kernel[definition]


def _root(wrapper: Any) -> Any:
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    return wrapper
