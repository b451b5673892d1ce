"""A loss and its gradient as Inductor IR, for any code generator."""

from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import ops

from inductor_ext.lowerings.common.ir_builders import tensor
from inductor_ext.lowerings.loss.cases import GradientCase, LossCase
from inductor_ext.lowerings.softmax.cases import scores_of


def cross_entropy(case: LossCase) -> list[ir.TensorBox]:
    scores = tensor(scores_of(case.logits))
    top = stock.reduce_amax(scores, case.dim, keepdims=True)
    shifted = stock.sub(scores, top)
    log_total = stock.make_pointwise(ops.log)(stock.sum_(stock.exp(shifted), case.dim, keepdims=True))
    if not case.is_summed:
        return [top, log_total]
    terms = stock.mul(stock.sub(shifted, log_total), tensor(case.weights()))
    return [top, log_total, stock.sum_(terms, case.dim, keepdims=True)]


def gradient(case: GradientCase) -> ir.TensorBox:
    return case.gradient
