"""Gives each op of the family its arithmetic for the row kernel."""

from torch._inductor import ir

from inductor_ext.codegen.triton.rows.arithmetic import (
    LogSoftmax,
    LogSoftmaxGradient,
    SafeSoftmax,
    Softmax,
    SoftmaxGradient,
)
from inductor_ext.lowerings.common.ir_builders import in_compute_dtype, inlined
from inductor_ext.lowerings.common.producers import operations, store_if_costly
from inductor_ext.lowerings.common.rows import MOST_READS, walk_rows
from inductor_ext.lowerings.softmax.cases import GradientCase, PlainCase, SoftmaxCase, scores_of


def safe_softmax(case: SoftmaxCase) -> ir.TensorBox:
    store_if_costly(case.x, [case.dim], MOST_READS)
    scores = case.scores(inlined(case.x), is_fused=bool(operations(case.x)))
    return walk_rows(SafeSoftmax("safe_softmax", scores, case.cast_may_overflow), case.dim, case.dtype)[0]


def plain_softmax(case: PlainCase) -> list[ir.TensorBox]:
    store_if_costly(case.x, [case.dim], MOST_READS)
    name, kind = ("log_softmax", LogSoftmax) if case.is_log else ("softmax", Softmax)
    return walk_rows(kind(name, scores_of(case.x)), case.dim, case.dtype)


def gradient(case: GradientCase) -> ir.TensorBox:
    for operand in (case.grad, case.output):
        store_if_costly(operand, [case.dim], 2 * MOST_READS)
    name, kind = ("log_softmax", LogSoftmaxGradient) if case.is_log else ("softmax", SoftmaxGradient)
    sources = map(in_compute_dtype, (case.grad, case.output))
    return walk_rows(kind(f"{name} gradient", *sources), case.dim, case.dtype)[0]
