"""Defines our loss ops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.loss.cases import GradientCase, LossCase
from inductor_ext.lowerings.loss.routes import ROUTES
from inductor_ext.lowerings.softmax.ops import normalisers


def _eager(logits: Tensor, dim: int, factors: Sequence[Tensor], is_summed: bool) -> list[Tensor]:
    top, log_total = normalisers(logits, dim, is_log=True)
    if not is_summed:
        return [top, log_total]
    return [top, log_total, math.prod(factors, start=logits - top - log_total).sum(dim, keepdim=True)]


# For each row it gives the two numbers whose subtraction makes log-probabilities of the logits. If ``is_summed``, it
# also gives the sum of those log-probabilities times all ``factors``.
cross_entropy = define_op(
    "cross_entropy(Tensor logits, int dim, Tensor[] factors, bool is_summed) -> Tensor[]",
    eager=_eager,
    fake=_eager,
    lowering=lambda *args: ROUTES.lower(LossCase(*args)),
)
# This op changes no value. Its operand is the gradient as a pointwise expression, and it chooses the kernel for that.
cross_entropy_backward = define_op(
    "cross_entropy_backward(Tensor gradient, int dim) -> Tensor",
    eager=lambda gradient, dim: gradient.clone(),
    fake=lambda gradient, dim: torch.empty_like(gradient),
    lowering=lambda *args: ROUTES.lower(GradientCase(*args)),
)
