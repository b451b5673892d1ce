"""Defines our softmax ops."""

import functools

import torch
from torch import Tensor
from torch._ops import OpOverload

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.softmax import routes

aten = torch.ops.aten


def _eager_safe(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._safe_softmax(x, dim, dtype)


def normalisers(x: Tensor, dim: int, is_log: bool) -> tuple[Tensor, Tensor]:
    """Returns the maximum of each row, and the sum of its shifted exponentials or the logarithm of that sum."""
    scores = x.to(compute_dtype(x.dtype))
    top = scores.amax(dim, keepdim=True)
    total = (scores - top).exp().sum(dim, keepdim=True)
    return top, total.log() if is_log else total


def _eager(is_log: bool, x: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    top, normaliser = normalisers(x, dim, is_log)
    return (x - top - normaliser if is_log else (x - top).exp() / normaliser).to(dtype), top, normaliser


def _eager_gradient(is_log: bool, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    wide = compute_dtype(grad.dtype)
    gradient = aten._log_softmax_backward_data if is_log else aten._softmax_backward_data
    return gradient(grad.to(wide), output.to(wide), dim, wide).to(dtype)


def _define(name: str, is_log: bool) -> tuple[OpOverload, OpOverload]:
    """Defines a forward, which also returns its ``normalisers``, and a gradient. Their results have ``dtype``."""
    forward, gradient = (functools.partial(each, is_log) for each in (_eager, _eager_gradient))
    return define_op(
        f"{name}(Tensor x, int dim, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
        eager=forward,
        fake=forward,
        lowering=functools.partial(routes.lower_plain, is_log),
    ), define_op(
        f"{name}_backward(Tensor grad, Tensor output, int dim, ScalarType dtype) -> Tensor",
        eager=gradient,
        fake=gradient,
        lowering=functools.partial(routes.lower_gradient, is_log),
    )


safe_softmax = define_op(
    "safe_softmax(Tensor x, int dim, ScalarType dtype) -> Tensor",
    eager=_eager_safe,
    fake=_eager_safe,
    lowering=routes.lower,
    why_aten=routes.why_aten,
)
softmax, softmax_backward = _define("softmax", is_log=False)
log_softmax, log_softmax_backward = _define("log_softmax", is_log=True)
