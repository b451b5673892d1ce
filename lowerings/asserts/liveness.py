"""Keeps asserts alive through Dynamo, AOTAutograd and the partitioner, each of which would drop some of them."""

import operator
import re
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from inductor_ext._core.nodes import bodies_of, graph_modules, is_control_flow
from inductor_ext.codegen.asserts.nodes import KeepAlive
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.graph_queries import is_backward

aten = torch.ops.aten

DEFAULT_MESSAGE = "Expected Tensor with single nonzero value, but got zero"

_SPELLINGS = (torch._assert_async, aten._assert_async, aten._assert_async.default, aten._assert_async.msg)
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


def _lower_keep_alive(tensors: Sequence[ir.TensorBox]) -> None:
    if V.graph.current_node.all_input_nodes[0].op != "placeholder":
        KeepAlive(tensors)


def nothing(tensors: Sequence[Tensor]) -> Tensor:
    """Returns an empty tensor, because the partitioner expects one from every op other than ATen's own asserts."""
    return torch.empty(0, dtype=torch.bool, device=tensors[0].device)


keep_alive = define_op(
    "keep_alive(Tensor[] tensors) -> Tensor",
    eager=nothing,
    fake=nothing,
    lowering=_lower_keep_alive,
)
fx.node.has_side_effect(keep_alive)
torch.library.register_vmap(keep_alive, lambda info, batch_dims, tensors: (keep_alive(tensors), None))


def condition_and_message(node: fx.Node) -> tuple[fx.Node, str]:
    given = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, str)]
    return node.all_input_nodes[0], (given[0] or "Assertion is failed") if given else DEFAULT_MESSAGE


def prepare(root: fx.GraphModule) -> None:
    """Adds each assert's source line to its message, and keeps control flow that holds an assert alive.

    It works on Dynamo's graph. Stack traces are in no cache key, so the line has to become part of the message.
    """
    for module in graph_modules(root):
        for node in list(module.graph.nodes):
            if _is_assert(node):
                condition, message = condition_and_message(node)
                frames = _FRAME.findall(node.stack_trace or "")
                located = "{} ({}:{})".format(message, *frames[-1]) if frames else message
                node.target, node.args, node.kwargs = aten._assert_async.msg, (condition, located), {}
                module.recompile()
            elif is_control_flow(node):
                bodies = bodies_of(node)
                if any(map(_may_assert, bodies)):
                    _use_result(node, bodies)
                    module.recompile()


def _is_assert(node: fx.Node) -> bool:
    return node.op == "call_function" and any(node.target is each for each in _SPELLINGS)


def _may_assert(body: torch.nn.Module) -> bool:
    return any(_is_assert(node) for module in graph_modules(body) for node in module.graph.nodes)


def _use_result(node: fx.Node, bodies: Sequence[fx.GraphModule]) -> None:
    """Gives a ``cond`` or a loop a dummy consumer, so that dead-code elimination keeps the asserts inside it."""
    results = list(node.meta["example_value"])
    position = next((number for number, each in enumerate(results) if isinstance(each, Tensor)), len(results))
    if position == len(results):
        for body in bodies:
            output = body.graph.output_node()
            with body.graph.inserting_before(output):
                output.args = ((*tree_leaves(output.args), body.graph.call_function(torch.zeros, ((),))),)
            body.recompile()
    with node.graph.inserting_before(node.next):
        node.graph.call_function(keep_alive, ([node.graph.call_function(operator.getitem, (node, position))],))


def is_forward(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the forward pass of training."""
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def pin_to_own_half(joint: fx.Graph, asserts: Sequence[object]) -> None:
    """Keeps each call of ``asserts`` in the pass where it was written. The partitioner would copy it into both."""
    inputs = [node for node in joint.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), Tensor)]
    tangents = [node for node in inputs if is_backward(node)][:1]
    for node in list(joint.nodes):
        if node.target not in asserts:
            continue
        if is_forward(node):
            node.meta["partitioner_tag"] = "must_be_in_forward"
        elif tangents:  # The backward of an ``autograd.Function`` has no tags.
            node.meta["partitioner_tag"] = "must_be_in_backward"
            if not any(user.target is keep_alive for user in tangents[0].users):
                # Before its first use of a gradient, the backward keeps only the nodes that later nodes read. So we add
                # a use of a gradient before the assert.
                with joint.inserting_before(node):
                    anchor = joint.call_function(keep_alive, (tangents,))
                anchor.meta["val"] = tangents[0].meta["val"].new_empty(0, dtype=torch.bool)


def keep_from_eager(graph: fx.Graph, ops: Sequence[object]) -> None:
    """``fallback_by_default`` runs every op without this mark in eager, where our asserts would lose their order."""
    if config.fallback_by_default:
        for node in (each for each in graph.nodes if each.target in ops):
            node.meta["custom"] = {"compile_with_inductor": {}, **node.meta.get("custom", {})}
