"""Adds IR nodes that are built by hand to the graph."""

from torch._inductor import ir
from torch._inductor.virtualized import V


def register(node: ir.OperationBuffer) -> None:
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)


class ExtraOutput(ir.TemplateBuffer):
    """A buffer with no operation of its own. Inductor takes only a few classes, this one among them, as realized."""

    def __init__(self, producer: ir.TemplateBuffer, layout: ir.FixedLayout) -> None:
        ir.OperationBuffer.__init__(self, name=None, layout=layout)
        self._producer = producer
        self.inputs = []
        self.operation_name = producer.get_operation_name()
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> ir.Operation:
        return self._producer
