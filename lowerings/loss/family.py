"""Declares the family, and puts its ops into the forward and the backward once the partitioner has split them."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._inductor.pattern_matcher import stable_topological_sort

from inductor_ext.lowerings.common.family import Call, Family, Probe, Stage
from inductor_ext.lowerings.common.graph_edits import call_beside, erase_unused, pass_through, replace
from inductor_ext.lowerings.common.graph_queries import final_readers, has_same_shape, is_pointwise, is_reduction
from inductor_ext.lowerings.common.provenance import CAST, dtype_of
from inductor_ext.lowerings.loss import ops
from inductor_ext.lowerings.loss.axes import PERMUTE, RESHAPES, dim_after
from inductor_ext.lowerings.loss.backward import CLASS_DIM, prepare_losses
from inductor_ext.lowerings.loss.search import MEANS, Loss, inlinable_producers, keep_inlined, loss_at
from inductor_ext.lowerings.softmax.patterns import bare

aten = torch.ops.aten


def _recognise_forward(node: fx.Node) -> Call | None:
    loss = None if node._erased else loss_at(node)
    return loss and Call(ops.cross_entropy, (bare(loss.log_softmax.scores),), functools.partial(_rewrite_forward, loss))


def _rewrite_forward(loss: Loss) -> None:
    """Replaces the reductions along the classes with one op. The log-probabilities stay, as a pointwise expression."""
    found, weighted = loss.log_softmax, loss.weighted
    logits, factors = bare(found.scores), weighted.factors if weighted else []
    call = call_beside(found.top, ops.cross_entropy, logits, found.dim, factors, bool(weighted))
    results = [call_beside(call, operator.getitem, call, number) for number in range(len(call.meta["val"]))]
    if weighted:
        replace(weighted.node, _reduced_like(weighted.node, results[2], logits, found.dim))
    for old, new in zip((found.normaliser, found.top), results[1::-1]):
        if not old._erased:
            replace(old, new)
    erase_unused(results)
    if any(each > call for each in factors):
        stable_topological_sort(call.graph)
    virtual = [node for node in (found.shifted, *loss.virtual) if not node._erased]
    keep_inlined([*virtual, *inlinable_producers([call, *virtual], logits)])


def _reduced_like(reduction: Any, row_sums: fx.Node, logits: fx.Node, dim: int) -> fx.Node:
    """Returns the value of ``reduction``, from the sums that it takes along each row."""
    result = call_beside(reduction, reduction.target, row_sums, *reduction.args[1:])
    if reduction.target in MEANS:
        count = logits.meta["val"].shape[dim]
        count = count if isinstance(count, int) else call_beside(reduction, aten.sym_size.int, logits, dim)
        result = call_beside(reduction, aten.div.Tensor, result, count)
    return call_beside(reduction, CAST, result, dtype_of(reduction))


def _recognise_gradient(node: fx.Node) -> Call | None:
    if CLASS_DIM not in node.meta:
        return None
    return Call(ops.cross_entropy_backward, (node,), functools.partial(_rewrite_gradient, node))


def _rewrite_gradient(gradient: fx.Node) -> None:
    """Hands the pointwise expression of the gradient to our op, which gives it the row kernel."""
    last, dim = _last_fusible_step(gradient, gradient.meta.pop(CLASS_DIM) - gradient.meta["val"].dim())
    if all(map(is_reduction, final_readers(last))):  # Nothing stores it, as when only a temperature is trained.
        keep_inlined([last, *inlinable_producers([last], last)])
        return
    call = pass_through(last, ops.cross_entropy_backward, dim % last.meta["val"].dim())
    keep_inlined([call, *inlinable_producers([call], last)])


def _last_fusible_step(gradient: fx.Node, dim: int) -> tuple[fx.Node, int]:
    """Follows ``gradient`` through the backward of casts, scales, caps and shifts. Also returns where ``dim`` ends up.

    Our kernel computes these steps too. Its result then has the type and the shape of the logits, and can replace them.
    """
    last, node = (gradient, dim), gradient
    while len(node.users) == 1:
        user: Any = next(iter(node.users))
        if user.target in (*RESHAPES, PERMUTE) and (after := dim_after(user, dim)):
            dim = after
        elif (is_pointwise(user) and has_same_shape(user, node)) or _shifts_rows(user, node, dim):
            last = (user, dim) if user.meta["val"].is_floating_point() else last
        else:
            break
        node = user
    return last


def _shifts_rows(user: Any, node: fx.Node, dim: int) -> bool:
    """Whether ``user`` is the backward of a slice that keeps every class, such as ``logits[:, :-1]``."""
    if user.target is not aten.slice_scatter.default or user.args[1] is not node:
        return False
    sliced = user.args[2] if len(user.args) > 2 else 0
    return user.args[0].target is aten.full.default and (sliced - dim) % node.meta["val"].dim() != 0


def _smoothed_loss(logits: Tensor) -> Tensor:
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")


FAMILY = Family(
    ops=[ops.cross_entropy],
    helper_ops=[ops.cross_entropy_backward],
    probes={"cross entropy": Probe(ops.cross_entropy, _smoothed_loss, [(8, 40)])},
    recognisers={Stage.EARLY_POST_GRAD: [_recognise_forward, _recognise_gradient]},
    passes={Stage.EARLY_JOINT: prepare_losses},
)
