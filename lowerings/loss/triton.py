"""Gives a loss and its gradient their arithmetic for the row kernel."""

from torch._inductor import ir

from inductor_ext.codegen.triton.rows.arithmetic import Elementwise, Normalisers, WeightedLogProbabilities
from inductor_ext.lowerings.common.ir_builders import in_compute_dtype
from inductor_ext.lowerings.common.rows import walk_rows
from inductor_ext.lowerings.loss.cases import GradientCase, LossCase
from inductor_ext.lowerings.softmax.cases import scores_of


def cross_entropy(case: LossCase) -> list[ir.TensorBox]:
    name, scores = "cross entropy", scores_of(case.logits)
    arithmetic = WeightedLogProbabilities(name, scores, case.weights()) if case.is_summed else Normalisers(name, scores)
    return walk_rows(arithmetic, case.dim, scores.dtype)


def gradient(case: GradientCase) -> ir.TensorBox:
    arithmetic = Elementwise("cross entropy gradient", in_compute_dtype(case.gradient))
    return walk_rows(arithmetic, case.dim, case.gradient.get_dtype())[0]
