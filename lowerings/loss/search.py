"""Tells whether a log-softmax is part of a loss, and finds the nodes that the loss's kernels compute for themselves."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from inductor_ext._core.compat.inlining import STAYS_INLINED
from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.graph_queries import (
    has_same_shape,
    is_backward,
    is_lookup,
    is_pointwise,
    is_view,
    private_producers,
    typical_elements,
)
from inductor_ext.lowerings.common.provenance import CAST, ancestors, dtype_of, is_tensor
from inductor_ext.lowerings.resize.ops import resize
from inductor_ext.lowerings.softmax.patterns import Decomposed, decomposed_softmax, has_rows

aten = torch.ops.aten

SUMS, MEANS = (aten.sum.default, aten.sum.dim_IntList), (aten.mean.default, aten.mean.dim)
_MOST_INLINED = 40  # Inductor recurses through the nodes of an expression, so their number needs a bound.
_LIMIT_FACTOR = 3  # A gradient with a trilinear resize stays within this multiple of the limits on an expression.


class WeightedSum(NamedTuple):
    """A sum or a mean, over at least the classes, of the log-probabilities times some ``factors``."""

    node: fx.Node
    factors: list[fx.Node]


class Loss(NamedTuple):
    log_softmax: Decomposed
    # These nodes lead from the log-probabilities to their readers, and are the nodes that must never be stored.
    virtual: list[fx.Node]
    weighted: WeightedSum | None


def loss_at(node: fx.Node) -> Loss | None:
    """Returns the loss whose log-probabilities ``node`` computes, if nothing needs all of them in memory."""
    found = decomposed_softmax(node)
    if not (found and found.is_log and has_rows(node, found.dim)) or found.shares_steps:
        return None
    virtual, sums = [node], []
    for source in virtual:
        for user in source.users:
            is_picked = is_lookup(user) and user.args[0] is source
            if is_picked or user in virtual or is_backward(user) or user.target is aten.sym_size.int:
                continue
            if is_view(user) or user.target is aten._unsafe_view.default or is_pointwise(user):
                virtual.append(user)
            elif weighted := _weighted_sum(user, found):
                sums.append(weighted)
            else:
                return None
    return Loss(found, virtual, next(iter(sums), None)) if len(sums) <= 1 and len(virtual) < _MOST_INLINED else None


def _weighted_sum(node: Any, found: Decomposed) -> WeightedSum | None:
    """Returns ``node`` as a sum that the forward kernel can take in. No factor may depend on the log-softmax."""
    if node.target not in (*SUMS, *MEANS) or compute_dtype(node.meta["val"].dtype) is not dtype_of(found.result):
        return None
    term, rank, factors = node.args[0], found.result.meta["val"].dim(), []
    if node.args[1:2] and node.args[1] and found.dim not in [each % rank for each in node.args[1]]:
        return None
    while term is not found.result:
        later = [each for each in term.all_input_nodes if found.top in ancestors([each], found.top.__le__)]
        is_product = term.target is aten.mul.Tensor and sum(map(is_tensor, set(term.args))) == 2
        if not (is_product or term.target is CAST) or len(later) != 1 or not has_same_shape(term, found.result):
            return None
        if compute_dtype(term.meta["val"].dtype) is not dtype_of(found.result):
            return None
        factors += [each for each in term.all_input_nodes if each not in later]
        (term,) = later
    is_on_device = all(each.meta["val"].device == term.meta["val"].device for each in factors)
    return WeightedSum(node, factors) if is_on_device else None


def inlinable_producers(consumers: list[fx.Node], like: fx.Node, others: Iterable[fx.Node] = ()) -> list[fx.Node]:
    """Returns the nodes of about the size of ``like`` that the kernel of ``consumers`` could compute for itself.

    No other node reads them, apart from the ``others``.
    """

    def is_inlinable(node: fx.Node) -> bool:
        moves = is_view(node) or node.target in (aten._unsafe_view.default, aten.slice_scatter.default)
        is_large = 2 * typical_elements(node) >= typical_elements(like)
        return is_large and (moves or is_pointwise(node) or is_cheap_resize(node))

    operands = [operand for each in consumers for operand in each.all_input_nodes]
    return private_producers([*consumers, *others], operands, is_inlinable)[:_MOST_INLINED]


def is_cheap_resize(node: Any) -> bool:
    """Whether ``node`` enlarges its input with at most two taps on each axis, and a tile kernel can compute it."""
    if node.target is not resize or not target_of(node.meta["val"].device).has_tile_kernels:
        return False
    x, _, mode = node.args[:3]
    return mode in ("nearest", "nearest-exact", "linear") and typical_elements(node) > typical_elements(x)


def keep_inlined(nodes: list[fx.Node]) -> None:
    """Asks Inductor to give none of ``nodes`` a buffer."""
    for node in nodes:
        node.meta[STAYS_INLINED] = _LIMIT_FACTOR
