"""Lets each layer sum its own part of the gradient of a bias that several layers share.

T5 adds its bias and its mask once, and gives the result to all layers. Autograd then adds the layers' whole gradients
before it sums over the batch, so each layer would have to write a tensor with an element for each score.
"""

from typing import Any

import torch
from torch import fx

from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.attention.axes import has_same_shape
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten


def sum_before_adding(gradient: fx.Node, editor: Editor) -> bool:
    """Turns ``sum(gradient + others)`` into ``sum(others) + sum(gradient)``, if the graph holds that."""
    chain: list[Any] = [gradient]
    while len(chain[-1].users) == 1 and _adds_alike(user := next(iter(chain[-1].users))):
        chain.append(user)
    total: Any = next(iter(chain[-1].users))
    if len(chain) == 1 or len(chain[-1].users) > 1 or packet_of(total) is not aten.sum:
        return False
    addition = chain[1]
    addition.replace_all_uses_with(addition.args[addition.args[0] is gradient])
    gradient.graph.erase_node(addition)
    others, own = (
        editor.call(total, total.target, each, *total.args[1:], **total.kwargs) for each in (total.args[0], gradient)
    )
    total.replace_all_uses_with(editor.call(total, aten.add.Tensor, others, own))
    gradient.graph.erase_node(total)
    return True


def _adds_alike(node: fx.Node) -> bool:
    """Whether ``node`` adds two different tensors of its own shape and type."""
    operands = node.all_input_nodes
    is_addition = node.target is aten.add.Tensor and len(operands) == 2 and not node.kwargs
    return is_addition and all(dtype_of(each) == dtype_of(node) and has_same_shape(each, node) for each in operands)
