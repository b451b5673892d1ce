"""Runs many small checks in one kernel. With ``ext.check``, each parameter and gradient would else cost a launch."""

from collections.abc import Sequence

from torch._inductor.scheduler import BaseSchedulerNode, ForeachKernelSchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.nodes import OffenderCheck, Report
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import target_of

_MOST_ELEMENTS = 1 << 22  # A larger tensor takes much longer than a launch, and a kernel of its own is tuned for it.


def batch_lone_checks(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Joins the checks that fused with nothing, just before their report.

    It takes only those that read inputs and outputs of the graph, since it would keep any other tensor alive longer.
    """
    lasting = {*V.graph.graph_inputs, *V.graph.get_output_names()}
    for report in [node for node in nodes if isinstance(node.node, Report)]:
        batch = [node for node in nodes if _can_wait(node, report, lasting)]
        if len(batch) > 1:
            nodes = _joined(batch, nodes, report)
    return nodes


def _can_wait(node: BaseSchedulerNode, report: BaseSchedulerNode, lasting: set[str]) -> bool:
    check = node.node
    assert isinstance(report.node, Report)
    if not isinstance(check, OffenderCheck) or check.flags != report.node.flags:
        return False
    operands = {dep.name for dep in node.read_writes.reads} - {check.flags}
    is_unchanged = operands.isdisjoint(node.scheduler.mutation_renames)
    is_small = target_of(check).has_tile_kernels and hint(check.get_numel()) <= _MOST_ELEMENTS
    return check.slot in report.node.messages and operands <= lasting and is_unchanged and is_small


def _joined(
    batch: Sequence[BaseSchedulerNode], nodes: Sequence[BaseSchedulerNode], report: BaseSchedulerNode
) -> list[BaseSchedulerNode]:
    joined = ForeachKernelSchedulerNode(report.scheduler, list(batch), use_custom_partition_algo=False)
    report.scheduler.name_to_fused_node.update({node.get_name(): joined for node in batch})
    others = [node for node in nodes if node not in batch]
    others.insert(others.index(report), joined)
    return others
