"""Merges the zero padding before a convolution, and the slice after it, into the convolution's own arguments."""

import operator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.lowerings.common.graph_edits import erase_unused
from inductor_ext.lowerings.common.graph_queries import readers
from inductor_ext.lowerings.common.zero_padding import without_zeros

aten = torch.ops.aten


def absorb_pads_and_slices(conv1d: OpOverload, weight_gradient: OpOverload, graph: fx.Graph) -> None:
    """Runs before the partitioner, so that training saves the unpadded input and the sliced output."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=conv1d):
        x, weight, bias, stride, left, dilation, length = node.args
        bare, (in_front,) = without_zeros(x)
        node.args = bare, weight, bias, stride, left + in_front, dilation, length
        erase_unused([x])
        _absorb_slice(node)
    for node in graph.find_nodes(op="call_function", target=weight_gradient):
        grad, x, inputs, taps, stride, left, dilation = node.args
        (bare_grad, (skipped,)), (bare, (in_front,)) = without_zeros(grad), without_zeros(x)
        node.args = bare_grad, bare, inputs, taps, stride, left + in_front - skipped * stride, dilation
        erase_unused([grad, x])


def _absorb_slice(conv: Any) -> None:
    """Makes ``conv`` compute only the slice that is taken of it, unless something could see the slice's strides."""
    user: Any = next(iter(conv.users), None)
    if len(conv.users) != 1 or user.target is not aten.slice.Tensor or len(user.args) != 4 or user.kwargs:
        return
    if any(reader.op == "output" for reader in readers(user)):
        return
    if user.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        return
    _, dim, start, end = user.args
    x, weight, bias, stride, left, dilation, whole = conv.args
    kept, start = user.meta["val"].shape[2], start or 0
    if dim not in (2, -1) or not isinstance(start, int) or start < 0 or not statically_known_true(kept > 0):
        return
    length = kept if isinstance(kept, int) else _offset_from([end, whole], kept, user)
    if length is not None:
        user.target, user.args = conv.target, (x, weight, bias, stride, left - start * stride, dilation, length)
        user.meta["val"] = user.meta["val"].new_empty(user.meta["val"].shape)
        conv.graph.erase_node(conv)


def _offset_from(candidates: list[Any], size: torch.SymInt, before: fx.Node) -> fx.Node | None:
    """Returns a node that computes ``size``, if that differs from one of ``candidates`` by a constant."""
    for candidate in candidates:
        if isinstance(candidate, fx.Node) and (offset := size.node.expr - candidate.meta["val"].node.expr).is_Integer:
            with before.graph.inserting_before(before):
                node = before.graph.call_function(operator.add, (candidate, int(offset)))
            node.meta["val"] = size
            return node
    return None
