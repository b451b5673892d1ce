"""Gives a check the loops of a node that reads the same memory, because on a CPU only matching loops fuse."""

from collections.abc import Sequence

import sympy
from torch._inductor import dependencies
from torch._inductor.dependencies import MemoryDep
from torch._inductor.loop_body import LoopBody
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_subs

from inductor_ext.codegen.asserts.nodes import KernelEffect


def adopt_loops(check: SchedulerNode, candidates: Sequence[BaseSchedulerNode]) -> None:
    if check.is_gpu() or len(check._body.iter_vars) != 1:
        return
    flat_reads = {dep.name: dep for dep in _direct_reads(check) if dep.is_contiguous() and dep.num_vars == 1}
    for host in candidates:
        if not isinstance(host, SchedulerNode) or host.is_template() or isinstance(host.node, KernelEffect):
            continue
        if check.get_name() in host.ancestors:
            continue
        for read in _direct_reads(host):
            if read.name in flat_reads and _visits_each_once(read, flat_reads[read.name]):
                _reshape(check, read)
                return


def _direct_reads(node: SchedulerNode) -> list[MemoryDep]:
    """Returns the node's reads in terms of its own loop variables. The reads that it has recorded use other ones."""
    reads = dependencies.extract_read_writes(node._body, *node.get_ranges(), normalize=False).reads
    return [dep for dep in reads if isinstance(dep, MemoryDep) and not dep.is_indirect()]


def _visits_each_once(read: MemoryDep, flat: MemoryDep) -> bool:
    ordered = read.normalize_with_stride_order()
    return ordered.size == flat.size and ordered.index == ordered.var_names[0]


def _reshape(check: SchedulerNode, read: MemoryDep) -> None:
    flat_body = check._body

    def body(index: Sequence[sympy.Expr]) -> object:
        return flat_body([sympy_subs(read.index, dict(zip(read.var_names, index)))])

    (variables,), ranges = dependencies.index_vars_no_squeeze(read.size, prefix="t")
    check._body = LoopBody(body, [variables], ranges, variables, [])
    check._sizes = check._body.sizes
    device = check.group[0]
    check.group = (device, check.scheduler.get_backend(device).group_fn(check._sizes))
    check.refresh_dependencies(normalize=True, need_clear_tiling_cache=True)
