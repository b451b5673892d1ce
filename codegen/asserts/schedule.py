"""Makes each report run after its checks and the previous report, and before every node that the assert guards."""

from collections.abc import Sequence

import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.emit import take_over_codegen
from inductor_ext.codegen.asserts.loops import adopt_loops
from inductor_ext.codegen.asserts.nodes import Check, KeepAlive, KernelEffect, Report

aten = torch.ops.aten

# No value in their operands makes these library calls fail or index out of bounds. Any other call may do both.
_HARMLESS_CALLS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten.convolution,
    aten.convolution_backward,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention,
}
_INTEGER_DIVISIONS = ("floordiv", "truncdiv", "mod", "remainder", "fmod")


def order_asserts(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Adds the ordering edges to ``nodes``, which are in program order.

    Reports with no guarded node between them are merged into the last of them.
    """
    if not any(isinstance(node.node, Report) for node in nodes):
        return nodes
    checks: list[BaseSchedulerNode] = []
    reports: list[BaseSchedulerNode] = []
    report_is_awaited = False
    for node in list(nodes):
        if reports and any(map(is_guarded, node.get_nodes())):
            _run_after(node, reports[-1:])
            report_is_awaited = True
        if isinstance(node.node, KernelEffect):
            assert isinstance(node, SchedulerNode)
            take_over_codegen(node)
        if isinstance(node.node, Check):
            checks.append(node)
        elif isinstance(report := node.node, Report):
            previous = reports[-1].node if reports else None
            if isinstance(previous, Report) and previous.flags == report.flags and not report_is_awaited:
                report.messages = previous.messages | report.messages
                _drop(reports.pop(), nodes)
            else:
                checks = [each for each in checks if _belongs_to(each, report)]
            _run_after(node, [*checks, *reports[-1:]])
            reports.append(node)
            report_is_awaited = False
    _update_ancestors(nodes)
    for position, node in enumerate(nodes):
        if isinstance(node, SchedulerNode) and isinstance(node.node, Check):
            adopt_loops(node, [*nodes[position:], *reversed(nodes[:position])])
    return nodes


def is_guarded(node: BaseSchedulerNode) -> bool:
    """Whether running ``node`` on data that fails an assert could do harm, or fail in some other way."""
    if isinstance(node.node, (Report, KeepAlive, ir.MultiOutput)):
        return False
    if any(output.get_mutations() for output in node.get_outputs()):
        return True
    if isinstance(node.node, ir.ExternKernel):
        return getattr(node.node.op_overload, "overloadpacket", None) not in _HARMLESS_CALLS
    if not isinstance(node, SchedulerNode):
        return False
    if node.is_template():
        sources = getattr(getattr(node.node, "program", None), "sources", ())
        return any(_is_indirect(dep) for source in sources for dep in source.get_reads())
    if any(map(_is_indirect, node.read_writes.reads_and_writes())):
        return True
    # Only a CPU faults on an integer division by zero.
    return not node.is_gpu() and any(map(node._body.has_op, _INTEGER_DIVISIONS))


def _is_indirect(dep: object) -> bool:
    return isinstance(dep, MemoryDep) and dep.is_indirect()


def _belongs_to(node: BaseSchedulerNode, report: Report) -> bool:
    return isinstance(node.node, Check) and node.node.flags == report.flags and node.node.slot in report.messages


def _run_after(node: BaseSchedulerNode, earlier: Sequence[BaseSchedulerNode]) -> None:
    """Makes ``earlier`` finish on every thread before ``node`` starts. The scheduler fuses across no such edge."""
    for each in earlier:
        edge = WeakDep(each.get_outputs()[0].get_name(), node.get_name(), is_fake=True)
        for member in node.get_nodes():
            member.add_fake_dep(edge)
        node.set_read_writes(node.read_writes.with_read(edge))


def _drop(node: BaseSchedulerNode, nodes: list[BaseSchedulerNode]) -> None:
    nodes.remove(node)
    del node.scheduler.name_to_fused_node[node.get_name()]
    V.graph.removed_operations.add(node.get_name())


def _update_ancestors(nodes: Sequence[BaseSchedulerNode]) -> None:
    """Adds the new edges to each node's ancestors. Stock's function for that fails once foreach nodes are grouped."""
    for node in nodes:
        for member in node.get_nodes():
            for dep in member.unmet_dependencies:
                parent = node.scheduler.name_to_buf[dep.name].defining_op
                if parent is not None and parent is not member:
                    member.ancestors |= {parent.get_name(), *parent.ancestors}
            node.ancestors |= member.ancestors
