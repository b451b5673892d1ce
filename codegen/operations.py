"""Adds IR nodes that are built by hand to the graph."""

from torch._inductor import ir
from torch._inductor.virtualized import V


def register(node: ir.OperationBuffer) -> None:
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)
