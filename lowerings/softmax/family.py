"""Declares the family, and puts its ops in the place of stock's decompositions.

Stock's attention patterns match ``_safe_softmax`` only in its decomposed form. So we let it decompose, and put back
together what those patterns did not take. The other softmaxes and all gradients stay decomposed until the partitioner
has run. It can then choose between saving a result and computing it again, just as it does for stock.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from inductor_ext._core import decisions
from inductor_ext._core.compat.inlining import STAYS_INLINED
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext._core.settings import active_settings
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.family import Call, Family, Probe, Stage
from inductor_ext.lowerings.common.graph_edits import call_beside, erase_unused, replace
from inductor_ext.lowerings.common.graph_queries import private_producers
from inductor_ext.lowerings.common.provenance import CAST, dtype_of
from inductor_ext.lowerings.softmax import ops, patterns
from inductor_ext.lowerings.softmax.cases import Neighbourhood
from inductor_ext.lowerings.softmax.routes import ROUTES

aten = torch.ops.aten


def _recognise_safe(node: fx.Node) -> Call | None:
    operands = patterns.safe_softmax_operands(node)
    return operands and Call(ops.safe_softmax, (*operands, dtype_of(node)))


def _guard_scores(joint: fx.Graph) -> None:
    """Guards the scores of each softmax that a tile kernel may compute.

    Without the attention family it guards none in a graph that may hold an attention, because stock's attention
    patterns match only a softmax that is unchanged.
    """
    if "attention" in active_settings.get().disabled and joint.find_nodes(op="call_function", target=aten.bmm.default):
        return
    for top in joint.find_nodes(op="call_function", target=aten.amax.default):
        if target_of(top.meta["val"].device).has_tile_kernels:
            patterns.guard_scores(top)


def _recognise_forward(node: fx.Node) -> Call | None:
    if not (found := patterns.decomposed_softmax(node)):
        return None
    case = Neighbourhood(node, [patterns.bare(found.scores)], found.dim, found.shares_steps, is_gradient=False)
    return _routed(ops.log_softmax if found.is_log else ops.softmax, case, found.top, found.normaliser)


def _recognise_gradient(node: fx.Node) -> Call | None:
    if not (found := patterns.decomposed_gradient(node)):
        return None
    operands = [patterns.bare(found.grad), patterns.bare(found.output)]
    case = Neighbourhood(node, operands, found.dim, len(found.total.users) > 1, is_gradient=True)
    return _routed(ops.log_softmax_backward if found.is_log else ops.softmax_backward, case)


def _routed(op: Any, case: Neighbourhood, *summary: fx.Node) -> Call:
    return Call(op, tuple(case.operands), functools.partial(_route, op, case, summary))


def _route(op: Any, case: Neighbourhood, summary: tuple[fx.Node, ...]) -> None:
    """Replaces the result and the ``summary`` of its rows with the results of ``op``, unless stock should keep them."""
    if route := ROUTES.first(case):
        decisions.record(op, case.operands[0].meta["val"], route.choice, route.reason, case.result)
        return
    # The op takes a final cast in, so that its result has the type of the operand that it may overwrite.
    (user, *others) = case.result.users
    result = user if not others and user.target is CAST and dtype_of(user) in FLOAT_DTYPES else case.result
    call = call_beside(case.result, op, *case.operands, case.dim, dtype_of(result))
    if not summary:
        replace(result, call)
        # The operands of a gradient are often long expressions, such as a softmax that is computed again.
        for node in private_producers([call], case.operands):
            node.meta.setdefault(STAYS_INLINED, 1)
        return
    parts = [call_beside(call, operator.getitem, call, number) for number in range(1 + len(summary))]
    for old, new in zip((result, *summary), parts):
        old.replace_all_uses_with(new)
    erase_unused([result, *summary, *parts])


def _gradient_probe(op: Any, aten_op: Any) -> Probe:
    return Probe(op, lambda grad, output: aten_op(grad, output, -1, grad.dtype), [(2, 4, 40)] * 2)


FAMILY = Family(
    ops=[ops.safe_softmax, ops.softmax, ops.log_softmax, ops.softmax_backward, ops.log_softmax_backward],
    probes={
        "safe softmax": Probe(ops.safe_softmax, lambda x: aten._safe_softmax(x, -1), [(2, 4, 40)]),
        "softmax": Probe(ops.softmax, lambda x: x.softmax(-1), [(2, 4, 40)]),
        "log-softmax": Probe(ops.log_softmax, lambda x: x.log_softmax(-1), [(2, 4, 40)]),
        "softmax backward": _gradient_probe(ops.softmax_backward, aten._softmax_backward_data),
        "log-softmax backward": _gradient_probe(ops.log_softmax_backward, aten._log_softmax_backward_data),
    },
    recognisers={Stage.JOINT: [_recognise_safe], Stage.EARLY_POST_GRAD: [_recognise_forward, _recognise_gradient]},
    passes={Stage.EARLY_JOINT: _guard_scores},
)
