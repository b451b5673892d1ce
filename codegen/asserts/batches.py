"""Runs many checks in one kernel. With ``ext.check``, each parameter and gradient would else cost a launch."""

import itertools
from collections.abc import Sequence

from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode, ForeachKernelSchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.nodes import OffenderCheck, Report
from inductor_ext.codegen.common.target import target_of


def batch_lone_checks(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Joins checks that fused with nothing, wherever that keeps no tensor alive for longer.

    Those that read only inputs and outputs of the graph wait for their report. The others join their neighbours.
    """
    lasting = {*V.graph.graph_inputs, *V.graph.get_output_names()}
    for report in [node for node in nodes if isinstance(node.node, Report)]:
        lone = {node for node in nodes if _is_lone_check(node, report.node)}
        waiting = [node for node in nodes if node in lone and _reads_only(node, lasting)]
        nodes = _with_batch(nodes, waiting, report)
        launches = [node for node in nodes if not isinstance(node.node, ir.MultiOutput)]
        for neighbours in [list(run) for is_lone, run in itertools.groupby(launches, lone.__contains__) if is_lone]:
            nodes = _with_batch(nodes, neighbours, neighbours[-1])
    return nodes


def _is_lone_check(node: BaseSchedulerNode, report: object) -> bool:
    check = node.node
    assert isinstance(report, Report)
    is_reported = isinstance(check, OffenderCheck) and check.flags == report.flags and check.slot in report.messages
    return is_reported and target_of(node.group[0]).has_tile_kernels


def _reads_only(node: BaseSchedulerNode, lasting: set[str]) -> bool:
    assert isinstance(node.node, OffenderCheck)
    operands = {dep.name for dep in node.read_writes.reads} - {node.node.flags}
    return operands <= lasting and operands.isdisjoint(node.scheduler.mutation_renames)


def _with_batch(
    nodes: list[BaseSchedulerNode], batch: Sequence[BaseSchedulerNode], before: BaseSchedulerNode
) -> list[BaseSchedulerNode]:
    if len(batch) < 2:
        return nodes
    joined = ForeachKernelSchedulerNode(before.scheduler, list(batch), use_custom_partition_algo=False)
    before.scheduler.name_to_fused_node.update({node.get_name(): joined for node in batch})
    position = nodes.index(before)
    return [node for node in (*nodes[:position], joined, *nodes[position:]) if node not in batch]
