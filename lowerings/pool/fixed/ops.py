"""Defines our fixed pooling ops, and the decompositions that put them in the place of ATen's.

ATen has already turned a 1-d pool into a 2-d one. Our max pool gives small offsets in place of int64 indices, and our
gradients take only the size of the input, so training saves those offsets and nothing else.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, Call, Probe, define_op
from inductor_ext.lowerings.common.graph_queries import second_result_is_read
from inductor_ext.lowerings.common.memory_formats import empty_with_plane, has_channels_last
from inductor_ext.lowerings.common.separable.routes import lower
from inductor_ext.lowerings.pool.fixed import cases, indices
from inductor_ext.lowerings.pool.fixed.geometry import Geometry
from inductor_ext.lowerings.pool.fixed.routes import ROUTES

aten = torch.ops.aten

AVG = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
MAX = {2: aten.max_pool2d_with_indices.default, 3: aten.max_pool3d_with_indices.default}
AVG_BACKWARD = {2: aten.avg_pool2d_backward.default, 3: aten.avg_pool3d_backward.default}
MAX_BACKWARD = {2: aten.max_pool2d_with_indices_backward.default, 3: aten.max_pool3d_with_indices_backward.default}

_GEOMETRY = "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_DIVISOR = "bool count_include_pad, int? divisor_override"
_INPUT = "SymInt[] plane, bool channels_last"
_MOST_OFFSET_BITS = 30


def _split(args: Sequence[Any]) -> tuple[Geometry, Sequence[Any]]:
    return Geometry(*args[: len(Geometry._fields)]), args[len(Geometry._fields) :]


def _of_an_average(args: Sequence[Any]) -> list[Any]:
    """Returns the arguments of ATen's average, which has no dilation."""
    geometry, divisor = _split(args)
    return [geometry.kernel, geometry.stride, geometry.padding, geometry.ceil_mode, *divisor]


def why_aten(x: Tensor, args: Sequence[Any]) -> str | None:
    geometry, divisor = _split(args)
    return ROUTES.reason(cases.Operands(x, geometry, bool(divisor), divisor[-1] if divisor else None))


def _eager_average(x: Tensor, *args: Any) -> Tensor:
    return AVG[len(args[0])](x, *_of_an_average(args))


def _eager_average_gradient(grad: Tensor, plane: Sequence[int], channels_last: bool, *args: Any) -> Tensor:
    x = empty_with_plane(grad, plane, channels_last)
    return x.copy_(AVG_BACKWARD[len(plane)](grad, x, *_of_an_average(args)))


def _eager_maximum(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(*args)
    values, winners = MAX[geometry.rank](x, *geometry)
    return values, geometry.offsets_of(winners, x.shape)


def _fake_maximum(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(*args)
    values, _ = MAX[geometry.rank](x, *geometry)
    return values, torch.empty_like(values, dtype=geometry.offsets(x.dim()).dtype)


def _eager_maximum_gradient(
    grad: Tensor, winners: Tensor, plane: Sequence[int], channels_last: bool, *args: Any
) -> Tensor:
    x = empty_with_plane(grad, plane, channels_last)
    winners = winners if winners.dtype == torch.int64 else Geometry(*args).indices_of(winners, plane)
    return x.copy_(MAX_BACKWARD[len(plane)](grad, x, *args, winners))


def _lower_average(x: ir.TensorBox, *args: Any) -> ir.TensorBox:
    geometry, divisor = _split(args)
    return lower(ROUTES, cases.average(x, geometry, *divisor))[0]


def _lower_average_gradient(grad: ir.TensorBox, plane: Sequence[Any], channels_last: bool, *args: Any) -> ir.TensorBox:
    geometry, divisor = _split(args)
    return lower(ROUTES, cases.average_gradient(grad, cases.windows_of_gradient(grad, plane, geometry), *divisor))[0]


def _lower_maximum(x: ir.TensorBox, *args: Any) -> tuple[ir.TensorBox, ir.TensorBox | None]:
    with_offsets = second_result_is_read(V.graph.current_node)
    values, *offsets = lower(ROUTES, cases.maximum(x, Geometry(*args), with_offsets))
    return values, offsets[0] if with_offsets else None


def _lower_indices(offsets: ir.TensorBox, plane: Sequence[Any], *args: Any) -> ir.TensorBox:
    geometry = Geometry(*args)
    form = geometry.offsets(len(offsets.get_size()))
    return indices.from_offsets(offsets, cases.windows_of_gradient(offsets, plane, geometry), form)


def _lower_maximum_gradient(
    grad: ir.TensorBox, winners: ir.TensorBox, plane: Sequence[Any], channels_last: bool, *args: Any
) -> ir.TensorBox:
    geometry = Geometry(*args)
    windows = cases.windows_of_gradient(grad, plane, geometry)
    return lower(ROUTES, cases.maximum_gradient(grad, winners, windows, geometry))[0]


avg_pool = define_op(
    f"avg_pool(Tensor x, {_GEOMETRY}, {_DIVISOR}) -> Tensor",
    eager=_eager_average,
    fake=_eager_average,
    lowering=_lower_average,
    why_aten=lambda x, *args: why_aten(x, args),
)
avg_pool_backward = define_op(
    f"avg_pool_backward(Tensor grad, {_INPUT}, {_GEOMETRY}, {_DIVISOR}) -> Tensor",
    eager=_eager_average_gradient,
    fake=lambda grad, plane, channels_last, *args: empty_with_plane(grad, plane, channels_last),
    lowering=_lower_average_gradient,
    why_aten=lambda grad, plane, channels_last, *args: why_aten(grad, args),
)
max_pool = define_op(
    f"max_pool(Tensor x, {_GEOMETRY}) -> (Tensor, Tensor)",
    eager=_eager_maximum,
    fake=_fake_maximum,
    lowering=_lower_maximum,
    why_aten=lambda x, *args: why_aten(x, args),
)
max_pool_indices = define_op(
    f"max_pool_indices(Tensor offsets, SymInt[] plane, {_GEOMETRY}) -> Tensor",
    eager=lambda offsets, plane, *args: Geometry(*args).indices_of(offsets, plane),
    fake=lambda offsets, *args: torch.empty_like(offsets, dtype=torch.int64),
    lowering=_lower_indices,
)
# ``winners`` holds our offsets, or eager's indices if its type is int64.
max_pool_backward = define_op(
    f"max_pool_backward(Tensor grad, Tensor winners, {_INPUT}, {_GEOMETRY}) -> Tensor",
    eager=_eager_maximum_gradient,
    fake=lambda grad, winners, plane, channels_last, *args: empty_with_plane(grad, plane, channels_last),
    lowering=_lower_maximum_gradient,
    why_aten=lambda grad, winners, plane, channels_last, *args: why_aten(grad, args),
)


def average_arguments(
    rank: int,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Any, ...]:
    return *Geometry.of(rank, kernel, stride, padding, 1, ceil_mode), count_include_pad, divisor_override


def maximum_arguments(
    rank: int, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Geometry:
    return Geometry.of(rank, kernel, stride, padding, dilation, ceil_mode)


def why_not_its_gradient(grad: Tensor, x: Tensor, args: Sequence[Any], *winners: Tensor) -> str | None:
    """Checks the sizes of a call in eager mode. Those of a compiled call were checked when it was traced."""
    geometry = _split(args)[0]
    if not geometry.is_valid or x.dim() - geometry.rank not in (1, 2):
        return "the window or the input is one that eager rejects"
    size = (*x.shape[: -geometry.rank], *geometry.pooled(x.shape[-geometry.rank :]))
    expected = [(size, dtype, x.device) for dtype in (x.dtype, torch.int64)]
    fits = all((each.shape, each.dtype, each.device) == like for each, like in zip((grad, *winners), expected))
    return None if fits and grad.numel() else "the gradient does not fit the input"


def _is_left_to_stock(op: OpOverload, x: Tensor, args: Sequence[Any]) -> bool:
    reason = why_aten(x, args) if V.aot_compilation else None  # A package cannot call our ops.
    if _split(args)[0].offsets(x.dim()).total_bits > _MOST_OFFSET_BITS:
        reason = "its window is too large for an offset of 32 bits"
    if reason:
        decisions.record(op, x, Choice.STOCK, reason)
    return bool(reason)


def _average(rank: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    ours = average_arguments(rank, *args, **kwargs)
    return LEAVE_TO_STOCK if _is_left_to_stock(avg_pool, x, ours) else avg_pool(x, *ours)


def _average_gradient(rank: int, grad: Tensor, x: Tensor, *args: Any) -> Any:
    ours = average_arguments(rank, *args)
    if _is_left_to_stock(avg_pool_backward, grad, ours):
        return LEAVE_TO_STOCK
    return avg_pool_backward(grad, x.shape[-rank:], has_channels_last(x, rank), *ours)


def _maximum(rank: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    geometry = maximum_arguments(rank, *args, **kwargs)
    if _is_left_to_stock(max_pool, x, geometry):
        return LEAVE_TO_STOCK
    values, offsets = max_pool(x, *geometry)
    return values, max_pool_indices(offsets, x.shape[-rank:], *geometry)


def _maximum_gradient(rank: int, grad: Tensor, x: Tensor, *args: Any) -> Any:
    geometry, winners = maximum_arguments(rank, *args[:-1]), args[-1]
    if _is_left_to_stock(max_pool_backward, grad, geometry):
        return LEAVE_TO_STOCK
    return max_pool_backward(grad, winners, x.shape[-rank:], has_channels_last(x, rank), *geometry)


def recognise_own_indices(node: fx.Node) -> Call | None:
    """Gives a gradient the offsets from which its indices were computed."""
    if node.target is not max_pool_backward:
        return None
    grad, winners, *rest = args = list[Any](node.args)
    while winners.target in (aten.alias.default, aten.detach.default):
        winners = winners.args[0]
    fields = len(Geometry._fields)
    if winners.target is not max_pool_indices or list(winners.args[-fields:]) != args[-fields:]:
        return None
    return Call(max_pool_backward, (grad, winners.args[0], *rest))


def _maximum_and_gradient(x: Tensor, grad: Tensor) -> Tensor:
    _, winners = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [2, 2], [1, 1], [1, 1], False, winners)


_IMAGE, _POOLED = (1, 2, 12, 16), (1, 2, 6, 8)

OPS = [avg_pool, max_pool, avg_pool_backward, max_pool_backward]
PROBES = {
    "fixed average pool": Probe(avg_pool, lambda x: F.avg_pool2d(x, 3, 2, 1), [_IMAGE]),
    "fixed average pool backward": Probe(
        avg_pool_backward,
        lambda grad, x: aten.avg_pool2d_backward(grad, x, [3, 3], [2, 2], [1, 1], False, True, None),
        [_POOLED, _IMAGE],
    ),
    "fixed max pool": Probe(max_pool, lambda x: F.max_pool2d(x, 3, 2, 1), [_IMAGE]),
    "fixed max pool backward": Probe(max_pool_backward, _maximum_and_gradient, [_IMAGE, _POOLED]),
}
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    op: functools.partial(decompose, rank)
    for decompose, by_rank in (
        (_average, AVG),
        (_maximum, MAX),
        (_average_gradient, AVG_BACKWARD),
        (_maximum_gradient, MAX_BACKWARD),
    )
    for rank, op in by_rank.items()
}
