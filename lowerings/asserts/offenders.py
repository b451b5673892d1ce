"""The checks that we add to a program ourselves. Each fails if a tensor of *offenders* has a nonzero element.

Plain ATen ops compute the offenders, so the partitioner and the scheduler see them as any other pointwise code. Nothing
that follows a failure can fault, so one report serves all the checks of a graph.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._inductor import config, ir
from torch._ops import OpOverload

from inductor_ext._core.nodes import packet_of
from inductor_ext._core.settings import active_settings
from inductor_ext.codegen.asserts.text import Message, inert
from inductor_ext.lowerings.asserts import liveness, portable
from inductor_ext.lowerings.asserts.cases import Offenders
from inductor_ext.lowerings.asserts.routes import ROUTES
from inductor_ext.lowerings.common.family import Stage, define_op
from inductor_ext.lowerings.common.graph_edits import call_beside
from inductor_ext.lowerings.common.provenance import ancestors, is_fusible

aten = torch.ops.aten


def _eager(offenders: Tensor, texts: Sequence[str], sizes: Sequence[int]) -> Tensor:
    if (found := offenders[offenders != 0]).numel():
        template = Message.decoded(texts, sizes, offenders.is_floating_point()).template("%d")
        raise RuntimeError(template % (found[0].item(),)[: len(texts) - 1])
    return liveness.nothing([offenders])


def _lower(offenders: ir.TensorBox, texts: Sequence[str], sizes: Sequence[sympy.Expr]) -> None:
    message = Message.decoded(texts, sizes, offenders.get_dtype().is_floating_point)
    ROUTES.lower(Offenders([offenders], [False], message))


def _define(name: str) -> OpOverload:
    """The message shows an offender after the first of ``texts``, and then the ``sizes`` between the others."""
    op = define_op(
        f"{name}(Tensor offenders, str[] texts, SymInt[] sizes) -> Tensor",
        eager=_eager,
        fake=lambda offenders, texts, sizes: liveness.nothing([offenders]),
        lowering=_lower,
    )
    fx.node.has_side_effect(op)
    portable.USERS_OF_FLAGS.append(op)
    return op


check_range = _define("check_range")
check_result = _define("check_result")
_CHECKS = (check_range, check_result)


def add_check(op: OpOverload, offenders: fx.Node, texts: Sequence[str], sizes: Sequence[Any] = ()) -> None:
    check = call_beside(offenders, op, offenders, list(map(inert, texts)), list(sizes))
    check.meta["partitioner_tag"] = offenders.meta.get("partitioner_tag")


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
    """Random numbers follow the order of their ops only where they are eager's."""
    return node.op == "call_function" and node.is_impure(impure_random=config.fallback_random)


# These passes run for every graph, after those of the families.
PASSES = {Stage.JOINT: _hide_from_partitioner, Stage.POST_GRAD: _put_in_program_order}
