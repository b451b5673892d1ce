"""Gives a check the loops of a node that reads the same memory, so that the two can fuse."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import config, dependencies
from torch._inductor.dependencies import MemoryDep
from torch._inductor.loop_body import LoopBody
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_product, sympy_subs

from inductor_ext.codegen.asserts.nodes import KernelEffect

Loops = dict[sympy.Symbol, sympy.Expr]  # It holds the size of each loop under its variable.


def adopt_loops(check: SchedulerNode, candidates: Sequence[BaseSchedulerNode]) -> None:
    """On a CPU only matching loops fuse. On a GPU the sizes must match, and a check of indices is worth repeating.

    An embedding, for example, loads each index once for every feature. Checking it there each time saves a launch.
    """
    assert isinstance(check.node, KernelEffect)
    if check.is_gpu() and check.node.offender_dtype not in (torch.int32, torch.int64):
        return
    flat_body = check._body.merge_loops()
    if len(flat_body.iter_vars) != 1 and (flat_body.iter_vars or not check.is_gpu()):
        return
    own_reads = [dep for dep in _direct_reads(flat_body)[0] if dep.name != check.node.flags]
    flat_reads = {dep.name: dep for dep in own_reads if dep.is_contiguous() and dep.size == flat_body.sizes[0]}
    for host in candidates:
        if not isinstance(host, SchedulerNode) or host.is_template() or isinstance(host.node, KernelEffect):
            continue
        if check.get_name() in host.ancestors or flat_reads.keys().isdisjoint(host.used_buffer_names()):
            continue
        if check.is_gpu() and check.group[1][0] in (host.group[1][0], sympy_product(host.group[1])):
            return
        reads, loops = _direct_reads(host._body)
        for read in reads:
            if read.name in flat_reads and _visits_each(read, flat_reads[read.name], may_repeat=check.is_gpu()):
                _reshape(check, flat_body, read.index, loops if check.is_gpu() else read.ranges)
                return


def _direct_reads(body: LoopBody) -> tuple[list[MemoryDep], Loops]:
    """Returns the reads in terms of the body's own loops, and those loops. A node records its reads in other terms."""
    accesses = dependencies.extract_read_writes(body, *body.sizes, normalize=False)
    reads = [dep for dep in accesses.reads if isinstance(dep, MemoryDep) and not dep.is_indirect()]
    return reads, accesses.var_ranges or {}


def _visits_each(read: MemoryDep, flat: MemoryDep, may_repeat: bool) -> bool:
    loops = {name: size for name, size in read.ranges.items() if read.index.has(name) or not may_repeat}
    ordered = MemoryDep(read.name, read.index, tuple(loops), tuple(loops.values())).normalize_with_stride_order()
    return ordered.size == flat.size and ordered.index == sum(ordered.var_names)


def _reshape(check: SchedulerNode, flat_body: LoopBody, position: sympy.Expr, loops: Loops) -> None:
    def body(index: Sequence[sympy.Expr]) -> object:
        return flat_body([sympy_subs(position, dict(zip(loops, index)))] * len(flat_body.iter_vars))

    (variables,), ranges = dependencies.index_vars_no_squeeze(list(loops.values()), prefix="t")
    check._body = LoopBody(body, [variables], ranges, variables, [])
    check._sizes = check._body.sizes
    device = check.group[0]
    check.group = (device, check.scheduler.get_backend(device).group_fn(check._sizes))
    # Stock merges the loops of a GPU's nodes only after fusion, and nodes share data only if their loops agree.
    check.refresh_dependencies(
        normalize=not (check.is_gpu() and config.loop_ordering_after_fusion), need_clear_tiling_cache=True
    )
