"""Prepares each loss in the joint graph, so that its backward is one pointwise expression of the saved logits."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext.lowerings.common.graph_queries import is_backward, is_pointwise, is_view
from inductor_ext.lowerings.loss.row_sums import sum_rows_by_algebra
from inductor_ext.lowerings.loss.search import Loss, inlinable_producers, is_cheap_resize, loss_at
from inductor_ext.lowerings.softmax.patterns import decomposed_gradient, guard_scores

aten = torch.ops.aten

# The node that gives the gradient of the logits holds the dimension of the classes under this key of its ``meta``.
CLASS_DIM = "inductor_ext_class_dim"


def prepare_losses(joint: fx.Graph) -> None:
    """Makes the backward of each loss compute its log-probabilities again, and need no reduction along the rows."""
    for node in joint.find_nodes(op="call_function", target=aten.sub.Tensor):
        if loss := loss_at(node):
            guard_scores(loss.log_softmax.top)
            if readers := _backward_readers(loss):
                _recompute(loss)
            for gradient in filter(None, map(decomposed_gradient, readers)):
                if gradient.is_log and sum_rows_by_algebra(gradient):
                    gradient.result.meta[CLASS_DIM] = gradient.dim


def _backward_readers(loss: Loss) -> list[fx.Node]:
    """Returns the nodes of the backward that are pointwise in the log-probabilities."""
    reached = list(loss.virtual)
    for node in reached:
        reached += [user for user in node.users if user not in reached and (is_pointwise(user) or is_view(user))]
    return list(filter(is_backward, reached))


def _recompute(loss: Loss) -> None:
    """Tells the partitioner to save neither the log-probabilities nor the result of a resize that only the loss reads.

    A node inside the user's own activation checkpoint keeps the policy that it has.
    """
    found = loss.log_softmax
    guard = found.top.all_input_nodes[0]
    backward = [node for node in guard.graph.nodes if is_backward(node) or node.target is aten.alias.default]
    producers = inlinable_producers([guard], guard, others=backward)
    if not any(map(is_cheap_resize, producers)):
        producers = []
    for node in (*producers, guard, found.shifted, *loss.virtual):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
