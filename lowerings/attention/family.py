"""Declares the family, and takes each softmax between two products along its route."""

import functools

import torch
from torch import fx

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.attention import Kind, decoded
from inductor_ext.lowerings.attention import ops
from inductor_ext.lowerings.attention.cases import AttentionCase
from inductor_ext.lowerings.attention.rewrite import Rewrite
from inductor_ext.lowerings.attention.routes import ROUTES
from inductor_ext.lowerings.attention.search import Candidate, candidate_at, softmax_parts
from inductor_ext.lowerings.attention.shared_bias import sum_before_adding
from inductor_ext.lowerings.attention.tables import sum_tables_in_order
from inductor_ext.lowerings.common.family import Call, Family, Probe, Stage
from inductor_ext.lowerings.common.graph_edits import pass_through

aten = torch.ops.aten


def _recognise(node: fx.Node) -> Call | None:
    candidate = None if node._erased else candidate_at(node)
    return candidate and Call(ops.attention, (node,), functools.partial(_route, candidate))


def _route(candidate: Candidate) -> None:
    # An exported program checks types at each cast. Tracing has run those checks, and Inductor drops them later.
    for node in candidate.product.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        node.graph.erase_node(node)
    case, softmax = AttentionCase(candidate), candidate.quotient
    while not case.obstacle and sum_before_adding(case.region):
        case.editor.finish()
        case = AttentionCase(candidate)
    if route := ROUTES.first(case):
        decisions.record(ops.attention, softmax.meta["val"], route.choice, route.reason.format(case=case), softmax)
    if not route:
        Rewrite(case.region, case.editor).run()
    elif route.choice is Choice.ATEN and case.vendor_call:
        case.editor.insert(*case.vendor_call)
    case.editor.finish()


def _after_routing(graph: fx.Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=ops.attention_gradient)
    sum_tables_in_order([each for each in calls if decoded(each.args[2]).kind is Kind.SUM])
    _hide_from_stocks_patterns(graph)


def _hide_from_stocks_patterns(graph: fx.Graph) -> None:
    """Stock's patterns check neither the axis of the softmax, nor the permutations, nor the value of a fill."""
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if parts := softmax_parts(node):
            pass_through(parts[0], ops.unmatched)


def _stop_hiding(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.unmatched):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


FAMILY = Family(
    ops=[ops.attention],
    helper_ops=[ops.attention_gradient, ops.attention_spans, ops.unmatched],
    probes={
        "attention": Probe(
            ops.attention,
            lambda q, k, v, bias: (q @ k.mT / 8 + bias).softmax(-1) @ v,
            [(2, 3, 20, 16), (2, 3, 24, 16), (2, 3, 24, 16), (3, 20, 24)],
        )
    },
    recognisers={Stage.EARLY_JOINT: [_recognise]},
    passes={Stage.EARLY_JOINT: _after_routing, Stage.JOINT: _stop_hiding},
)
