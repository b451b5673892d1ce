"""Questions about FX graphs and IR nodes, which both the lowerings and the patches of torch ask."""

import operator
from typing import Any

import torch
from torch import fx
from torch._inductor import ir

# These higher-order ops run whole graphs. The others are inlined while they are traced, as checkpointing is, or take a
# function that becomes part of one kernel, as FlexAttention does.
_CONTROL_FLOW = ("cond", "switch", "while_loop", "while_loop_stack_output", "scan", "map_impl", "invoke_subgraph")


def packet_of(node: fx.Node) -> Any:
    """Returns the op that ``node`` calls, such as ``aten.add`` for any of its overloads, or None for other nodes."""
    return getattr(node.target, "overloadpacket", None)


def stems_from(node: fx.Node, *packets: Any) -> bool:
    """Whether ``node`` is part of the decomposition of one of these ops, under any overload."""
    # FX keeps a copy of the overload, which compares unequal to the original.
    return getattr(node.meta.get("original_aten"), "overloadpacket", None) in packets


def is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "inductor_ext"


def example_of(node: fx.Node) -> Any:
    """Returns the example value of a node in a graph from Dynamo or from export."""
    return node.meta.get("example_value", node.meta.get("val"))


def storage_of(x: ir.IRNode) -> ir.IRNode:
    """Returns the buffer or the expression that ``x`` is, or is a view of."""
    while isinstance(x, (ir.MutableBox, ir.BaseView)):
        x = x.data
    return x


def graph_modules(root: torch.nn.Module) -> list[fx.GraphModule]:
    """Returns the graph of ``root`` and all its subgraphs, such as the branches of a ``cond``."""
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def is_control_flow(node: fx.Node | None) -> bool:
    op = node and node.target
    return isinstance(op, torch._ops.HigherOrderOperator) and op.name() in _CONTROL_FLOW


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """Returns the subgraphs that a higher-order op is given."""
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    attributes = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
    return [body for body in attributes if isinstance(body, fx.GraphModule)]


def is_root(graph: fx.Graph) -> bool:
    """Whether a traced graph is the whole program. AOTAutograd describes the outputs of no subgraph."""
    return "desc" in graph.output_node().meta
