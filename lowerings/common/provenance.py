"""Traces where a value in an FX graph comes from, and whether fused code can give it other bits than eager does."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext._core.nodes import packet_of

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
# These ops only move or select elements, so their results need no rounding unless they also cast.
_EXACT = (
    *(aten.abs, aten.neg, aten.relu, aten.where, aten.maximum, aten.minimum, aten.amax, aten.amin),
    *(aten.clone, aten.copy, aten.cat, aten.repeat, aten.flip, aten.index, aten.gather, aten.embedding),
    *(aten.index_put, aten._unsafe_index_put, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter, aten.diagonal_scatter),
)


def ancestors(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda node: True) -> dict[fx.Node, None]:
    """Returns ``nodes`` and all that they are computed from, as an ordered set. It stops where ``through`` fails."""
    pending = list(nodes)
    found: dict[fx.Node, None] = {}
    while pending:
        if (node := pending.pop()) not in found and through(node):
            found[node] = None
            pending += node.all_input_nodes
    return found


def dtype_of(node: Any) -> torch.dtype | None:
    value = node.meta.get("val")
    return value.dtype if isinstance(value, Tensor) else None


def is_tensor(argument: object) -> bool:
    return isinstance(argument, fx.Node) and dtype_of(argument) is not None


def is_computation(node: Any) -> bool:
    """Whether ``node`` is a new tensor that a kernel may keep in registers."""
    op = node.args[0].target if node.target is operator.getitem else node.target
    is_known = isinstance(op, OpOverload) and op.namespace in ("aten", "prims", "inductor_ext")
    return is_known and not op.is_view and not op._schema.is_mutable


def is_exact(node: fx.Node) -> bool:
    floats = {dtype for dtype in map(dtype_of, node.all_input_nodes) if dtype in FLOAT_DTYPES}
    return packet_of(node) in _EXACT and floats == {dtype_of(node)}


def is_fusible(node: fx.Node) -> bool:
    """Whether ``node`` is neither a matrix product nor a convolution, whose results a library always stores."""
    return packet_of(node) not in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution)
