"""Keeps asserts alive through Dynamo, AOTAutograd and the partitioner, each of which would drop some of them."""

import operator
import re
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from inductor_ext._core.nodes import graph_modules
from inductor_ext.codegen.asserts.nodes import KeepAlive
from inductor_ext.lowerings.common.family import define_op

aten = torch.ops.aten

DEFAULT_MESSAGE = "Expected Tensor with single nonzero value, but got zero"

_SPELLINGS = (torch._assert_async, aten._assert_async, aten._assert_async.default, aten._assert_async.msg)
# Other higher-order ops, checkpointing among them, are inlined while they are traced.
_CONTROL_FLOW = ("cond", "switch", "while_loop", "scan", "map_impl", "invoke_subgraph")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


def _lower_keep_alive(tensors: Sequence[ir.TensorBox]) -> None:
    if V.graph.current_node.all_input_nodes[0].op != "placeholder":
        KeepAlive(tensors)


def _nothing(tensors: Sequence[Tensor]) -> Tensor:
    """Returns an empty tensor, because the partitioner expects one from every op other than ATen's own asserts."""
    return torch.empty(0, dtype=torch.bool, device=tensors[0].device)


keep_alive = define_op(
    "keep_alive(Tensor[] tensors) -> Tensor",
    eager=_nothing,
    fake=_nothing,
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
            elif isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _CONTROL_FLOW:
                bodies = _bodies(node, module)
                if any(map(_may_assert, bodies)):
                    _use_result(node, bodies)
                    module.recompile()


def _bodies(node: fx.Node, module: fx.GraphModule) -> list[fx.GraphModule]:
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    return [body for name in names if isinstance(body := operator.attrgetter(name)(module), fx.GraphModule)]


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


def pin_to_own_half(joint: fx.Graph) -> None:
    """Keeps each assert in the pass where it was written. The partitioner would copy it into both."""
    inputs = [node for node in joint.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), Tensor)]
    tangents = [node for node in inputs if node.meta.get("partitioner_tag") == "is_backward"][:1]
    for node in list(joint.nodes):
        if node.target not in (aten._assert_async.msg, keep_alive):
            continue
        if node.meta.get("partitioner_tag") == "is_forward":
            node.meta["partitioner_tag"] = "must_be_in_forward"
        elif tangents:  # The backward of an ``autograd.Function`` has no tags.
            node.meta["partitioner_tag"] = "must_be_in_backward"
            if not any(user.target is keep_alive for user in tangents[0].users):
                # Before its first use of a gradient, the backward keeps only the nodes that later nodes read. So we add
                # a use of a gradient before the assert.
                with joint.inserting_before(node):
                    anchor = joint.call_function(keep_alive, (tangents,))
                anchor.meta["val"] = tangents[0].meta["val"].new_empty(0, dtype=torch.bool)
