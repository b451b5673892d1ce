"""Defines the ops that stand for the attention kernels in a graph, and one that keeps stock's patterns away."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from inductor_ext.lowerings.attention import eager, routes, triton
from inductor_ext.lowerings.common.family import define_op


def _define(name: str, lowering: Callable[..., Any]) -> OpOverload:
    """``work`` is an encoded ``Work``, whose formulas name the ``tensors`` and the axes by their numbers."""
    schema = f"{name}(Tensor[] tensors, SymInt[] sizes, str work, Device device) -> Tensor[]"
    return define_op(schema, eager=eager.results, fake=eager.empty_results, lowering=lowering)


attention = _define("attention", routes.lower)
attention_gradient = _define("attention_gradient", routes.lower)
attention_spans = _define("attention_spans", triton.spans)
unmatched = define_op("unmatched(Tensor x) -> Tensor", eager=torch.clone, fake=torch.clone, lowering=lambda x: x)
