"""Takes over, in one scheduler, the nodes that can be shaders, and has the transfers written around all its nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_ext._core.compat.single_objects import TRANSFERS
from inductor_ext._core.decisions import Choice
from inductor_ext._core.settings import active_settings
from inductor_ext.codegen.clike.gpu_mapping import gpu_splits
from inductor_ext.codegen.clike.scheduling import CLikeScheduling
from inductor_ext.codegen.clike.space import extent, members
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.vulkan import coverage
from inductor_ext.codegen.vulkan.device import active_limits
from inductor_ext.codegen.vulkan.dialect import WGSL
from inductor_ext.codegen.vulkan.homes import homes_bound
from inductor_ext.codegen.vulkan.kernel import Shader
from inductor_ext.codegen.vulkan.product import product_in
from inductor_ext.codegen.vulkan.tiled_product import TiledProduct
from inductor_ext.codegen.vulkan.transfers import Transfers


def parts_of_a_row(device: torch.device, dtype: torch.dtype, rows: sympy.Expr, length: sympy.Expr) -> int:
    """Returns into how many parts a reduction should cut each row. One that can be no shader stays whole."""
    is_shader = device.type == "cpu" and dtype in WGSL.types and not free_unbacked_symbols([rows, length])
    return gpu_splits(hint(rows), hint(length)) if is_shader else 1


class VulkanScheduling(CLikeScheduling):
    dialect, choice, prefix = WGSL, Choice.VULKAN, "vulkan"

    def __init__(self, scheduler: Any, claimed: set[str]) -> None:
        super().__init__(scheduler, claimed)
        self._limits = active_limits()
        self._transfers = transfers = Transfers(scheduler, self._is_ours)

        def enter_node(stock: Callable[..., None], node: BaseSchedulerNode) -> None:
            transfers.before_node(node)
            stock(node)

        TRANSFERS.put((scheduler, "codegen"), transfers.around_codegen)
        TRANSFERS.put((scheduler, "enter_context"), enter_node)

    @classmethod
    def why_not(cls, node: SchedulerNode, device: torch.device) -> str | None:
        reason = coverage.why_not_this_graph() or super().why_not(node, device)
        return reason or next(coverage.obstacles(node, active_limits()), None)

    def _share_a_space(self, *nodes: BaseSchedulerNode) -> bool:
        """Also keeps to the device's bindings, and lets a product take only the pointwise nodes that follow from it."""
        first, second = nodes
        if not super()._share_a_space(*nodes) or len(homes_bound(first) | homes_bound(second)) > self._limits.tensors:
            return False
        if product_in(members(first)):
            follows = bool(first.get_operation_names() & second.ancestors)
            return follows and extent(members(second)) == (extent(members(first))[0], 1)
        return not product_in(members(second))

    def preamble(self) -> str:
        device = active_settings.get().device
        return f"from inductor_ext.codegen.vulkan.runtime import Program\nvulkan_program = Program({device!a})"

    def kernel_of(self, nodes: Sequence[SchedulerNode], device: torch.device) -> Shader:
        if buffer := product_in(nodes):
            return TiledProduct(buffer, nodes, self._limits, self._transfers)
        return Shader(nodes, self._limits, self._transfers)
