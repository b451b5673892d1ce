"""Decides where in a graph the checks of ``offenders.py`` stand, and so in which order and when they report."""

from typing import Any

import torch
from torch import fx
from torch._inductor import config

from inductor_ext._core.nodes import packet_of
from inductor_ext._core.settings import active_settings
from inductor_ext.lowerings.asserts import liveness, portable
from inductor_ext.lowerings.asserts.offenders import check_range, check_result
from inductor_ext.lowerings.common.family import Stage
from inductor_ext.lowerings.common.graph_edits import call_beside
from inductor_ext.lowerings.common.provenance import ancestors, is_fusible

aten = torch.ops.aten

_CHECKS = (check_range, check_result)


def _checks(graph: fx.Graph) -> list[Any]:
    return [node for node in graph.nodes if node.target in _CHECKS]


def _hide_from_partitioner(joint: fx.Graph) -> None:
    """Moves the checks of a forward pass to its end.

    The partitioner never recomputes across an op that it does not know, so it would save more tensors around each.
    """
    if checks := [node for node in _checks(joint) if liveness.is_forward(node)]:
        last = max(node for node in joint.nodes if liveness.is_forward(node) and node.op == "call_function")
        for check in reversed([each for each in checks if each is not last]):
            last.append(check)
    liveness.pin_to_own_half(joint, _CHECKS)


def _put_in_program_order(graph: fx.Graph) -> None:
    """Moves each check back to just after its operands, now that the partitioner has run."""
    for check in reversed(_checks(graph)):
        offenders = check.args[0]
        if packet_of(offenders) is aten.full and not offenders.args[1]:  # Stock has folded the test to a constant.
            graph.erase_node(check)
        elif offenders.op != "placeholder":
            max(check.all_input_nodes).append(check)
    if active_settings.get().raises and (checks := _checks(graph)):
        _check_before_writing(graph, checks[-1])
    liveness.keep_from_eager(graph, (*_CHECKS, liveness.keep_alive))


def _check_before_writing(graph: fx.Graph, last_check: fx.Node) -> None:
    """Makes every check come before the first write to an input, so that a failed call changes no input.

    Each such write is a ``copy_`` at the end of the graph, but stock later turns some earlier ops into writes in place.
    """
    writes: Any = graph.find_nodes(op="call_function", target=aten.copy_.default)
    effects = [node for node in graph.nodes if node <= last_check and _keeps_its_order(node)]
    needed = ancestors(node for node in effects if node not in writes)
    for write in writes:
        if write.args[0] in needed:  # A later use of the old value keeps stock from writing in place.
            call_beside(write, liveness.keep_alive, [write.args[0]])
    waiting = [user for write in writes if write.args[0] not in needed for user in write.args[0].users]
    if active_settings.get().check == "off" and all(map(is_fusible, needed)):
        # The checks need none of the heavy work, so they go first. A sync at the end would leave the GPU idle.
        waiting = [node for node in graph.nodes if node.op != "placeholder" and node not in needed]
        last_check.meta[portable.REPORTS_AT_ONCE] = True
    if first := min(waiting, default=None):
        for node in sorted(each for each in needed if each > first):
            first.prepend(node)


def _keeps_its_order(node: fx.Node) -> bool:
    """Whether ``node`` has a side effect. A random op counts only if it draws from eager's generator."""
    return node.op == "call_function" and node.is_impure(impure_random=config.fallback_random)


# These passes run for every graph, after those of the families.
PASSES = {Stage.JOINT: _hide_from_partitioner, Stage.POST_GRAD: _put_in_program_order}
