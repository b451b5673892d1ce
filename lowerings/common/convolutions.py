"""What the conv1d and depthwise families share while a graph is traced."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.lowerings.common.routes import Route, RouteTable


@dataclass(frozen=True)
class TracedCall:
    """A call of ATen's convolution or its backward while the graph is traced, when we can still leave it to stock."""

    x: Tensor
    weight: Tensor
    other: Tensor | None  # This is the bias in a forward, and the gradient of the result in a backward.
    groups: int
    is_transposed: bool

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype


NOT_COVERED = [
    Route(Choice.STOCK, "it is transposed", when=lambda case: case.is_transposed),
    Route(
        Choice.STOCK,
        "{case.dtype} is not a floating-point type that we convolve",
        when=lambda case: case.dtype not in FLOAT_DTYPES,
    ),
    Route(
        Choice.STOCK,
        "the input or the weight is empty",
        when=lambda case: any(guard_or_false(size == 0) for size in (*case.x.shape, *case.weight.shape)),
    ),
]
TYPES_DIFFER = Route(
    Choice.STOCK,
    "the types or the devices of its operands differ",
    when=lambda case: not are_alike(case.x, case.weight, case.other),
)


def is_left_to_stock(routes: RouteTable, op: OpOverload, call: TracedCall) -> bool:
    """Whether one of ``routes`` gives this call of ATen's ``op`` to stock. If so, its reason is recorded.

    A target with tiled products takes such a forward later, and records its own reason then.
    """
    is_taken_later = call.target.has_tiled_products and op is torch.ops.aten.convolution.default
    if (reason := routes.reason(call)) and not is_taken_later:
        decisions.record(op, call.x, Choice.STOCK, reason)
    return reason is not None


def are_alike(*operands: Tensor | None) -> bool:
    return len({(each.dtype, each.device) for each in operands if each is not None}) == 1


def sizes_fit(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> bool:
    """Whether the operands of a convolution agree on the numbers of channels."""
    fits = x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
    return bool(fits and (bias is None or bias.shape == weight.shape[:1]))


def padded(
    x: Tensor,
    taps: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    dilation: Sequence[int],
    plane: Sequence[int],
) -> Tensor:
    """Pads or crops ``x`` to just the elements from which a convolution without padding computes ``plane`` outputs."""
    for dim, (count, step, front, gap, outputs) in enumerate(zip(taps, stride, before, dilation, plane), 2):
        needed = (outputs - 1) * step + (count - 1) * gap + 1
        longer = F.pad(x, [0, 0] * (x.dim() - 1 - dim) + [max(front, 0), needed + abs(front)])
        x = longer.narrow(dim, max(-front, 0), needed)
    return x
