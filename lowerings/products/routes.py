"""Which calls stay with the CPU's library, and why. A loop that the C++ generator wrote would be far slower."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false
from torch.utils._pytree import tree_leaves

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.vulkan.device import active_limits
from inductor_ext.lowerings.common.convolutions import are_alike
from inductor_ext.lowerings.common.routes import Route, RouteTable


@dataclass(frozen=True)
class LibraryCall:
    node: fx.Node
    is_attention: bool

    @property
    def operands(self) -> list[Tensor]:
        return [value for each in self.node.all_input_nodes if isinstance(value := each.meta["val"], Tensor)]

    @property
    def dtype(self) -> torch.dtype:
        return self.operands[0].dtype

    @property
    def has_shader_type(self) -> bool:
        return self.dtype == torch.float32 or (self.dtype == torch.float16 and active_limits().has_float16)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.operands, *tree_leaves(self.node.meta["val"])]

    @property
    def fits_the_device(self) -> bool:
        """Whether the device can bind each tensor as float32. An attention also stores its scores."""
        sizes = [each.numel() * 4 for each in self.tensors]
        if self.is_attention:
            queries, keys = (each.meta["val"].shape for each in self.node.args[:2])  # type: ignore[union-attr]
            sizes.append(queries[0] * queries[1] * queries[2] * keys[2] * 4)
        return all(size <= active_limits().tensor_bytes for size in sizes)


ROUTES = RouteTable(
    {
        LibraryCall: [
            Route(Choice.ATEN, "the device has no shader for {case.dtype}", lambda case: not case.has_shader_type),
            Route(
                Choice.ATEN,
                "the types of its operands differ",
                when=lambda case: not are_alike(*case.operands[: 3 if case.is_attention else None]),
            ),
            Route(
                Choice.ATEN, "one of its sizes depends on the data", lambda case: free_unbacked_symbols(case.tensors)
            ),
            Route(
                Choice.ATEN,
                "an operand or the result is empty",
                when=lambda case: any(guard_or_false(each.numel() == 0) for each in case.tensors),
            ),
            Route(
                Choice.ATEN,
                "one of its tensors is larger than the device can bind",
                when=lambda case: not case.fits_the_device,
            ),
        ]
    }
)
