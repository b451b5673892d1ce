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
from inductor_ext.codegen.common.arithmetic import hint

Loops = dict[sympy.Symbol, sympy.Expr]  # It holds the size of each loop under its variable.


def adopt_loops(check: SchedulerNode, candidates: Sequence[BaseSchedulerNode]) -> None:
    """Rewrites ``check`` to run in the loops of the first of ``candidates`` that reads all that it checks.

    On a CPU only matching loops fuse. On a GPU the numbers of elements must match, so a check of indices may repeat:
    an embedding loads each index once for every feature, and checking it there each time saves a launch.
    """
    assert isinstance(check.node, KernelEffect)
    if check.is_gpu() and check.node.offender_dtype not in (torch.int32, torch.int64):
        return
    body = check._body.merge_loops()
    reads, own_loops = _direct_reads(body)
    own_reads = {dep.name: dep for dep in reads if dep.name != check.node.flags and dep.ranges == own_loops}
    for host in candidates:
        if not isinstance(host, SchedulerNode) or host.is_template() or isinstance(host.node, KernelEffect):
            continue
        if check.get_name() in host.ancestors or own_reads.keys().isdisjoint(host.used_buffer_names()):
            continue
        if check.is_gpu() and check.group[1][0] in (host.group[1][0], sympy_product(host.group[1])):
            return
        if check.is_gpu() and _is_large_and_symbolic(sympy_product(host.group[1])):
            continue
        reads, loops = _direct_reads(host._body)
        for read in (each for each in reads if each.name in own_reads):
            if (point := _same_element(own_reads[read.name], read, may_repeat=check.is_gpu())) is not None:
                _reshape(check, body, point, loops if check.is_gpu() else read.ranges)
                return


def _is_large_and_symbolic(elements: sympy.Expr) -> bool:
    """Whether repeats of a check cost more than a launch. With symbolic sizes, Triton cannot merge the repeats."""
    return not sympy.sympify(elements).is_number and hint(elements) > 1 << 22


def _direct_reads(body: LoopBody) -> tuple[list[MemoryDep], Loops]:
    """Returns the reads in terms of the body's own loops, and those loops. A node records its reads in other terms."""
    accesses = dependencies.extract_read_writes(body, *body.sizes, normalize=False)
    reads = [dep for dep in accesses.reads if isinstance(dep, MemoryDep) and not dep.is_indirect()]
    return reads, accesses.var_ranges or {}


def _same_element(own: MemoryDep, read: MemoryDep, may_repeat: bool) -> list[sympy.Expr] | None:
    """If ``read`` visits all that ``own`` does, returns where in its loops ``own`` reads the element of ``read``."""
    loops = {name: size for name, size in read.ranges.items() if read.index.has(name) or not may_repeat}
    if own.num_vars == 1 and own.is_contiguous() and not own.index.is_number:
        ordered = MemoryDep(read.name, read.index, tuple(loops), tuple(loops.values())).normalize_with_stride_order()
        return [read.index] if ordered.size == own.size and ordered.index == ordered.var_names[0] else None
    renamed = sympy_subs(own.index, dict(zip(own.var_names, loops)))
    return list(loops) if may_repeat and own.size == tuple(loops.values()) and renamed == read.index else None


def _reshape(check: SchedulerNode, old_body: LoopBody, point: Sequence[sympy.Expr], loops: Loops) -> None:
    def body(index: Sequence[sympy.Expr]) -> object:
        return old_body([sympy_subs(each, dict(zip(loops, index))) for each in point])

    (variables,), ranges = dependencies.index_vars_no_squeeze(list(loops.values()), prefix="t")
    check._body = LoopBody(body, [variables], ranges, variables, [])
    check._sizes = check._body.sizes
    device = check.group[0]
    check.group = (device, check.scheduler.get_backend(device).group_fn(check._sizes))
    # Stock merges the loops of a GPU's nodes only after fusion, and nodes share data only if their loops agree.
    is_merged = not (check.is_gpu() and config.loop_ordering_after_fusion)
    check.refresh_dependencies(normalize=is_merged, need_clear_tiling_cache=True)
