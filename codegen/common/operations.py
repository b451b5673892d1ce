"""Adds IR nodes that we construct ourselves to the graph that is being lowered."""

from torch._inductor import ir
from torch._inductor.virtualized import V


def register(node: ir.OperationBuffer) -> None:
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)


class ExtraOutput(ir.TemplateBuffer):
    """A further output of a template, which has no operation of its own.

    It is a ``TemplateBuffer`` because Inductor counts only a few classes as already computed, and that is one of them.
    """

    def __init__(self, producer: ir.TemplateBuffer, layout: ir.FixedLayout) -> None:
        ir.OperationBuffer.__init__(self, name=None, layout=layout)
        self._producer = producer
        self.inputs = []
        self.operation_name = producer.get_operation_name()
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> ir.Operation:
        return self._producer
