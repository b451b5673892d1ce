"""Finds each softmax that lies between two matrix products, and says why the search of its region may give up."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.common.graph_queries import is_backward, is_view, typical_elements
from inductor_ext.lowerings.common.provenance import CAST

aten = torch.ops.aten

PLAIN_PRODUCTS, BIASED_PRODUCTS = (aten.bmm, aten.mm), (aten.baddbmm, aten.addmm)
_FARTHEST = 200  # The search for a product gives up after this many nodes.


class NotFusible(Exception):
    """Ends the analysis of one softmax. Its message is the reason that users read."""


class Candidate(NamedTuple):
    """A softmax as stock decomposes it, ``exponentials / total``, and the product that its input comes from."""

    quotient: fx.Node
    exponentials: fx.Node
    total: fx.Node
    product: fx.Node


def softmax_parts(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns the exponentials and their total, if ``node`` divides the one by the other."""
    if node.target is not aten.div.Tensor or len(node.all_input_nodes) != 2:
        return None
    exponentials, total = node.all_input_nodes
    is_total = total.target is aten.sum.dim_IntList and total.args[0] is exponentials
    return (exponentials, total) if is_total and exponentials.target is aten.exp.default else None


def candidate_at(node: fx.Node) -> Candidate | None:
    if not (parts := softmax_parts(node)):
        return None
    # A sink adds a column, so the product has at least half as many elements. The products behind a bias are smaller.
    fewest = typical_elements(node) // 2
    before = _products(parts[0], lambda each: [x for x in each.all_input_nodes if typical_elements(x) >= fewest])
    first = next(before, None)
    has_second = first and next(_products(node, lambda each: each.users), None)
    return Candidate(node, *parts, first) if first and has_second else None


def is_product(node: fx.Node) -> bool:
    return packet_of(node) in (*PLAIN_PRODUCTS, *BIASED_PRODUCTS)


def is_plain_product(node: fx.Node) -> bool:
    """Newer versions of torch turn a product over a single term, as in the backward for one query, into a ``mul``."""
    is_outer = node.target is aten.mul.Tensor and name_of(node) == "bmm" and len(node.all_input_nodes) == 2
    return is_outer or packet_of(node) in PLAIN_PRODUCTS


def matrices_of(product: Any) -> tuple[fx.Node, fx.Node]:
    return product.args[:2] if packet_of(product) in PLAIN_PRODUCTS else product.args[1:3]


def name_of(node: fx.Node) -> str:
    """Returns the name by which the user knows the op."""
    op = node.meta.get("original_aten") or node.target
    return str(getattr(op, "overloadpacket", op)).rpartition(".")[2]


def _products(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> Iterator[fx.Node]:
    """Yields the products that ``start`` reaches through ops that keep the size of a tensor, nearest first."""
    reached = [start]
    for node in reached:
        for each in neighbours(node):
            if each not in reached and len(reached) < _FARTHEST and not is_backward(each):
                if is_product(each):
                    yield each
                elif keeps_size(each):
                    reached.append(each)


def keeps_size(node: fx.Node) -> bool:
    if node.target in (CAST, operator.getitem) or packet_of(node) is aten.native_dropout or is_view(node):
        return True
    is_op = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)
    reorders_or_adds = (
        aten.cat,
        aten.clone,
        aten._unsafe_view,
        aten.constant_pad_nd,
        aten.flip,
        torch.ops.prims.rev,
        aten.cumsum,
    )
    return is_op and (torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet_of(node) in reorders_or_adds)
