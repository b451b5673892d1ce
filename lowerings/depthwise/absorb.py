"""Prepares the graph so that a depthwise filter can take in the pads and the pointwise ops before it."""

from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from inductor_ext._core.compat.inlining import STAYS_INLINED
from inductor_ext.lowerings.common.graph_edits import erase_unused
from inductor_ext.lowerings.common.graph_queries import private_producers
from inductor_ext.lowerings.common.zero_padding import constant_pads, without_zeros

aten = torch.ops.aten


def absorb_pads(forward: OpOverload, input_gradient: OpOverload, weight_gradient: OpOverload, graph: fx.Graph) -> None:
    """Merges zero pads into our ops. It runs before the partitioner, so that training saves the unpadded input."""
    node: Any
    for op, operand in ((forward, 0), (weight_gradient, 1)):
        for node in graph.find_nodes(op="call_function", target=op):
            x = node.args[operand]
            bare, in_front = without_zeros(x)
            node.update_arg(operand, bare)
            _add_padding(node, in_front)
            erase_unused([x])
    for node in graph.find_nodes(op="call_function", target=input_gradient):
        _absorb_crop(node)


def keep_producers_inlined(forward: OpOverload, graph: fx.Graph) -> None:
    """Marks the pointwise ops that only a filter needs, so that its lowering decides whether they get a buffer."""
    for conv in graph.find_nodes(op="call_function", target=forward):
        for node in private_producers([conv], conv.all_input_nodes[:1]):
            node.meta[STAYS_INLINED] = 1


def _add_padding(node: Any, in_front: list[int]) -> None:
    """Adds to the argument ``before``, which is the third from the end in each of our ops."""
    node.update_arg(len(node.args) - 3, [old + new for old, new in zip(node.args[-3], in_front, strict=True)])


def _absorb_crop(gradient: Any) -> None:
    """Makes ``gradient`` compute only what the gradient of a pad keeps of it, if that has a fixed size."""
    crop: Any = next(iter(gradient.users), None)
    if len(gradient.users) != 1 or not (pads := constant_pads(crop)) or max(pads) > 0:
        return
    plane = list(crop.meta["val"].shape[2:])
    if all(isinstance(size, int) and size > 0 for size in plane):
        crop.target, crop.args = gradient.target, (*gradient.args[:3], plane, *gradient.args[4:])
        _add_padding(crop, [-pad for pad in (pads[::2] + [0] * len(plane))[: len(plane)]][::-1])
        gradient.graph.erase_node(gradient)
