"""Makes each report run after its checks and the previous report, and before every node that the assert guards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext._core.nodes import is_control_flow
from inductor_ext.codegen.asserts.clamps import trust_clamps
from inductor_ext.codegen.asserts.emit import take_over_codegen
from inductor_ext.codegen.asserts.loops import adopt_loops
from inductor_ext.codegen.asserts.nodes import Check, KeepAlive, KernelEffect, OffenderTrap, Report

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
    """Adds the ordering edges to ``nodes``, which are in program order."""
    if not any(isinstance(node.node, (Report, KernelEffect)) for node in nodes):
        return nodes
    _merge_reports_and_guard(nodes)
    checks: defaultdict[tuple[str, int], list[BaseSchedulerNode]] = defaultdict(list)
    earlier_failures: list[BaseSchedulerNode] = []
    for node in nodes:
        trust_clamps(node)
        if isinstance(effect := node.node, KernelEffect):
            assert isinstance(node, SchedulerNode)
            take_over_codegen(node)
        if isinstance(effect, Check):
            checks[effect.flags, effect.slot].append(node)
        elif isinstance(effect, OffenderTrap):
            earlier_failures.append(node)
        elif isinstance(effect, Report):
            own_checks = [check for slot in effect.messages for check in checks[effect.flags, slot]]
            _run_after(node, [*own_checks, *earlier_failures])
            earlier_failures = [node]
    _update_ancestors(nodes)
    for position, node in enumerate(nodes):
        if isinstance(node, SchedulerNode) and isinstance(node.node, (Check, OffenderTrap)):
            adopt_loops(node, [*nodes[position:], *reversed(nodes[:position])])
    return nodes


def _merge_reports_and_guard(nodes: list[BaseSchedulerNode]) -> None:
    """Makes each guarded node wait for a report. A report that no node waits for is merged into the next one."""
    latest: list[Any] = []  # It holds the latest report, once there is one.
    latest_urgent: list[Any] = []
    unawaited: list[Any] = []
    for node in list(nodes):
        if isinstance(report := node.node, Report):
            if earlier := _mergeable(report, unawaited):
                report.messages = earlier.node.messages | report.messages
                report.is_urgent |= earlier.node.is_urgent
                unawaited.remove(earlier)
                _drop(earlier, nodes)
            unawaited.append(node)
            latest, latest_urgent = [node], [node] if report.is_urgent else latest_urgent
        elif latest and any(map(_outlasts_the_call, node.get_nodes())):
            _run_after(node, latest)
            unawaited = []
        elif latest_urgent and any(map(is_guarded, node.get_nodes())):
            _run_after(node, latest_urgent)
            if latest_urgent[0] in unawaited:
                del unawaited[: unawaited.index(latest_urgent[0]) + 1]


def _mergeable(report: Report, unawaited: Sequence[Any]) -> Any:
    """Returns the earlier report of the same flags, unless it would then come after an urgent one of other flags."""
    for node in reversed(unawaited):
        if node.node.flags == report.flags:
            return node
        if node.node.is_urgent or report.is_urgent:
            break
    return None


def _outlasts_the_call(node: BaseSchedulerNode) -> bool:
    """Whether ``node`` writes to an input, has an effect outside the graph, or runs a subgraph that may do either."""
    scheduler = node.scheduler
    written = [name for output in node.get_outputs() for name in output.get_mutations()]
    if any(scheduler.mutation_real_name.get(name, name) not in scheduler.name_to_buf for name in written):
        return True
    call = node.node
    return isinstance(call, ir.EffectfulKernel) or (isinstance(call, ir.ExternKernel) and is_control_flow(call.fx_node))


def is_guarded(node: BaseSchedulerNode) -> bool:
    """Whether running ``node`` on data that fails an assert could do harm, or fail in some other way."""
    if isinstance(node.node, (Report, KeepAlive, ir.MultiOutput)):
        return False
    if isinstance(node.node, OffenderTrap) or any(output.get_mutations() for output in node.get_outputs()):
        return True
    if isinstance(node.node, ir.ExternKernel):
        return getattr(node.node.op_overload, "overloadpacket", None) not in _HARMLESS_CALLS
    if not isinstance(node, SchedulerNode):
        return False
    if node.is_template():
        sources = getattr(getattr(node.node, "program", None), "sources", ())
        return any(_is_indirect(dep) for source in sources for dep in source.get_reads())
    # An empty tensor is never loaded, but an index into it still has a bounds check.
    if node._body.indirect_vars or any(map(_is_indirect, node.read_writes.reads_and_writes())):
        return True
    # Only a CPU faults on an integer division by zero.
    return not node.is_gpu() and any(map(node._body.has_op, _INTEGER_DIVISIONS))


def _is_indirect(dep: object) -> bool:
    return isinstance(dep, MemoryDep) and dep.is_indirect()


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
