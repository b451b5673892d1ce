"""Lets each layer sum its own part of the gradient of a bias that several layers share.

T5 adds its bias and its mask once, and gives the result to all layers. Autograd then adds the layers' whole gradients
before it sums over the batch, so each layer would have to write a tensor with an element for each score.
"""

from typing import Any

import torch
from torch import fx

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.attention import GRADIENT
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.attention.region import Region
from inductor_ext.lowerings.common.graph_queries import has_same_shape
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten


def sum_before_adding(region: Region) -> bool:
    """Turns one ``sum(gradient + others)`` into ``sum(others) + sum(gradient)``, and returns whether it found one."""
    for gradient, value in region.values.items():
        for user in gradient.users if GRADIENT in value.term.givens else ():
            is_with_others = _adds_alike(user) and not all(each in region.values for each in user.all_input_nodes)
            if is_with_others and (total := _sum_after(user)):
                _distribute(total, user, gradient)
                return True
    return False


def _distribute(total: Any, addition: Any, gradient: fx.Node) -> None:
    editor = Editor(gradient)
    addition.replace_all_uses_with(addition.args[addition.args[0] is gradient])
    gradient.graph.erase_node(addition)
    others, own = (
        editor.call(total, total.target, each, *total.args[1:], **total.kwargs) for each in (total.args[0], gradient)
    )
    total.replace_all_uses_with(editor.call(total, aten.add.Tensor, others, own))
    gradient.graph.erase_node(total)


def _sum_after(addition: fx.Node) -> Any:
    """Returns the sum that ``addition`` leads to through further additions, if nothing else reads any of them."""
    user = next(iter(addition.users)) if len(addition.users) == 1 else None
    if user and _adds_alike(user):
        return _sum_after(user)
    return user if user and packet_of(user) is aten.sum else None


def _adds_alike(node: fx.Node) -> bool:
    """Whether ``node`` adds two different tensors of its own shape and type."""
    operands = node.all_input_nodes
    is_addition = node.target is aten.add.Tensor and len(operands) == 2 and not node.kwargs
    return is_addition and all(dtype_of(each) == dtype_of(node) and has_same_shape(each, node) for each in operands)
