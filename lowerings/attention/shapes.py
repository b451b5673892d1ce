"""Boils the work of a kernel down to the numbers from which its launch is planned."""

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.attention import Kind, Matrix
from inductor_ext.codegen.common.formula import Dim, loads_in
from inductor_ext.codegen.common.target import TritonTarget
from inductor_ext.codegen.triton.attention.plan import AttentionShape, SharedBytes, feature_chunks, summed_lanes
from inductor_ext.lowerings.attention.axes import flat
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.attention.staging import is_cut_beforehand, matrix_uses, shared_indices


def shape_to_plan(case: KernelCase) -> AttentionShape:
    work, target = case.work, TritonTarget(case.device)
    held, walked = work.held_and_walked
    groups, is_summed = work.groups, (False, True)
    batch = tuple(axis for axis in work.rows if axis not in (*work.queries, *groups))
    repeats: Dim = ()
    if work.kind is Kind.SUM:
        kept = set(flat(work.results[0].dims))
        held, walked = (summed_lanes(axes, kept, case.sizes) for axes in (held, walked))
        others = [axis for axis in work.rows + work.keys if axis not in held + walked]
        batch, repeats = (tuple(axis for axis in others if (axis in kept) == keeps) for keeps in (True, False))
        groups, is_summed = (), (kept.isdisjoint(held), kept.isdisjoint(walked))
    # The weights of a softmax that is not linear need the total of the whole row, so its walk cannot be shared.
    is_linear = not work.softmax or work.softmax.is_linear
    return AttentionShape(
        kind=work.kind,
        batch=hint(case.extent(batch)),
        groups=hint(case.extent(groups)),
        held=hint(case.extent(held)),
        walked=hint(case.extent(walked)),
        repeats=hint(case.extent(repeats)),
        is_summed=is_summed,
        may_grow=not case.extent(walked).is_number,
        may_split=is_linear and bool(work.weighted or work.kind is Kind.SUM),
        is_uneven=bool(work.spans),
        head=max((_width(case, use.matrix) for use in matrix_uses(work)), default=0),
        shared=_shared_bytes(case),
        multiprocessors=target.multiprocessors,
        shared_memory_bytes=target.shared_memory_bytes,
    )


def _width(case: KernelCase, matrix: Matrix) -> int:
    return sum(feature_chunks(int(case.sizes[matrix.feature])))


def _shared_bytes(case: KernelCase) -> SharedBytes:
    work, held, held_in_steps, walked, cut = case.work, 0, 0, 0, 0
    for use in matrix_uses(work):
        count, width = use.precision.pieces_of(use.matrix.dtype), _width(case, use.matrix)
        size = width * count * use.precision.dtype.itemsize
        if not use.is_walked:
            held += size
        elif work.kind is Kind.SUM and any(use.matrix == each.of_rows for each in work.products):
            held_in_steps += size
            held += 0 if is_cut_beforehand(case, use) or count == 1 else size
        else:
            walked += size
            cut += 0 if is_cut_beforehand(case, use) or count == 1 else size
    in_tiles = [each for each in loads_in(work) if not any(map(each.axes.isdisjoint, (work.queries, work.keys)))]
    if work.kind is Kind.SUM:  # A sum loads once what varies only along the axes that it keeps.
        in_tiles = [each for each in in_tiles if not each.axes <= set(flat(work.results[0].dims))]
    in_tiles = [each for each in in_tiles if not each.operands]  # Triton fetches no gathered element ahead.
    short = shared_indices(case)
    element = sum(2 if each.args[0] in short else case.tensors[each.args[0]].get_dtype().itemsize for each in in_tiles)
    return SharedBytes(held, held_in_steps, walked, element, cut)
