"""Restates a call of an ATen op as a call of ours, with as few dimensions as possible so that shapes share a graph."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from inductor_ext.lowerings.common.memory_formats import has_channels_last, memory_format
from inductor_ext.lowerings.pool import ops as pool
from inductor_ext.lowerings.pool.fixed import ops as fixed
from inductor_ext.lowerings.pool.routes import why_aten as why_no_pool
from inductor_ext.lowerings.resize import ops as resize
from inductor_ext.lowerings.resize.cases import Operands as ResizeOperands
from inductor_ext.lowerings.resize.modes import BACKWARD, Method
from inductor_ext.lowerings.resize.routes import ROUTES as RESIZE_ROUTES
from inductor_ext.lowerings.softmax.ops import safe_softmax
from inductor_ext.lowerings.softmax.routes import why_aten as why_no_softmax

aten = torch.ops.aten

_LARGE = 1 << 20  # On fewer elements, the launch takes longer than even a poorly planned kernel.


class Operand(NamedTuple):
    position: int  # This is its position among the arguments of ATen's op.
    dtype: torch.dtype
    shape: tuple[int, ...]


class Call(NamedTuple):
    """Stands for ``op(*operands, sizes, *constants)``. ``sizes`` is left out if it is empty."""

    op: OpOverload
    operands: Sequence[Operand]
    layout: torch.memory_format  # Every operand has this layout.
    sizes: Sequence[int]
    constants: tuple[Hashable, ...]
    size_class: Hashable  # One launch plan serves all calls of one class well.
    result_shape: Sequence[int]


def _size_class(elements: int, results: int) -> tuple[int, ...]:
    """Classes grow by a factor of 4 in the elements for each result, and of 16 in the results. Small ones are wider."""
    bits = (elements // results).bit_length()
    return (bits // 2, results.bit_length() // 4) if elements >= _LARGE else (bits // 5,)


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call | str:
    if reason := why_no_softmax(x, dim, dtype or x.dtype):
        return reason
    if not -x.dim() <= dim < x.dim():
        return "the input lacks that dimension"
    dim %= x.dim()
    shape = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
    size_class = _size_class(x.numel(), shape[0] * shape[2])
    operands, constants = [Operand(0, x.dtype, shape)], (1, dtype or x.dtype)
    return Call(safe_softmax, operands, torch.contiguous_format, (), constants, size_class, x.shape)


def _why_aten_pools(rank: int, x: Tensor, bins: Sequence[int]) -> str | None:
    if len(bins) != rank or x.dim() - rank not in (1, 2):
        return "the input or the output has a rank that eager rejects"
    return why_no_pool(x, bins)


def _planes(position: int, tensor: Tensor, rank: int, channels_last: bool) -> Operand:
    batch = tensor.shape[:-rank] if channels_last else [math.prod(tensor.shape[:-rank])]
    return Operand(position, tensor.dtype, (*batch, *tensor.shape[-rank:]))


def _pool(op: OpOverload, rank: int, x: Tensor, bins: Sequence[int]) -> Call | str:
    if reason := _why_aten_pools(rank, x, bins):
        return reason
    last, shape = pool.eager_writes_channels_last(x, rank), (*x.shape[:-rank], *bins)
    size_class = _size_class(x.numel(), math.prod(shape))
    return Call(op, [_planes(0, x, rank, last)], memory_format(last, rank), bins, (), size_class, shape)


def _pool_backward(op: OpOverload, rank: int, grad: Tensor, x: Tensor, *indices: Tensor) -> Call | str:
    if reason := _why_aten_pools(rank, x, grad.shape[-rank:]) or pool.why_not_its_gradient(rank, grad, x, *indices):
        return reason
    last = pool.eager_writes_channels_last(x, rank)
    operands = [_planes(position, each, rank, last) for position, each in zip((0, 2), (grad, *indices))]
    return Call(
        op, operands, memory_format(last, rank), x.shape[-rank:], (last,), _size_class(x.numel(), grad.numel()), x.shape
    )


def _fixed_pool_backward(op: OpOverload, grad: Tensor, x: Tensor, args: Sequence[Any], *indices: Tensor) -> Call | str:
    rank = len(args[0])
    if reason := fixed.why_aten(x, args) or fixed.why_not_its_gradient(grad, x, args, *indices):
        return reason
    last = has_channels_last(x, rank)
    # The gradient is the first argument of ATen's op, and the indices of a max pool are the eighth.
    operands = [_planes(position, each, rank, last) for position, each in zip((0, 7), (grad, *indices))]
    size_class = _size_class(x.numel(), x.numel() // x.shape[-1])
    return Call(op, operands, memory_format(last, rank), x.shape[-rank:], (last, *args), size_class, x.shape)


def _fixed_average_backward(rank: int, grad: Tensor, x: Tensor, *args: Any) -> Call | str:
    return _fixed_pool_backward(fixed.avg_pool_backward, grad, x, fixed.average_arguments(rank, *args))


def _fixed_maximum_backward(grad: Tensor, x: Tensor, *args: Any) -> Call | str:
    return _fixed_pool_backward(fixed.max_pool_backward, grad, x, fixed.maximum_arguments(3, *args[:-1]), args[-1])


def _resize_backward(
    mode: str, rank: int, grad: Tensor, resized: Sequence[int], size: Sequence[int], *args: Any
) -> Call | str:
    method = Method.from_aten(mode, rank, args)
    if reason := resize.why_not_its_gradient(rank, grad, resized, size):
        return reason
    if reason := RESIZE_ROUTES.reason(ResizeOperands(grad, size[2:], resized, method)):
        return reason
    last = has_channels_last(grad, rank)
    shape = tuple(grad.shape) if last else (1, size[0] * size[1], *resized)
    size_class = (
        grad.numel() >= _LARGE,
        *((bins // extent).bit_length() // 2 for extent, bins in zip(size[2:], resized)),
    )
    return Call(
        resize.resize_backward,
        [Operand(0, grad.dtype, shape)],
        memory_format(last, rank),
        size[2:],
        method,
        size_class,
        size,
    )


# Each of these functions returns the call of our op, or the reason to leave the call to ATen.
RESTATED: dict[OpOverload, Callable[..., Call | str]] = {
    aten._safe_softmax.default: _softmax,
    **{
        op: functools.partial(restate, ours, rank)
        for restate, ours, by_rank in (
            (_pool, pool.avg_pool, pool.AVG),
            (_pool, pool.max_pool, pool.MAX),
            (_pool_backward, pool.avg_pool_backward, pool.AVG_BACKWARD),
            (_pool_backward, pool.max_pool_backward, pool.MAX_BACKWARD),
        )
        for rank, op in by_rank.items()
    },
    # Of the fixed pools and the resizes, we take the gradients for which CUDA's kernels use atomics or are wrong.
    **{op: functools.partial(_fixed_average_backward, rank) for rank, op in fixed.AVG_BACKWARD.items()},
    fixed.MAX_BACKWARD[3]: _fixed_maximum_backward,
    **{op: functools.partial(_resize_backward, *key) for key, op in BACKWARD.items() if "nearest" not in key[0]},
}
