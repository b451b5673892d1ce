"""Safe softmax as Inductor IR, for any code generator."""

import math
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import ops

from inductor_ext._core.nodes import storage_of
from inductor_ext.lowerings.common.cpp_workarounds import fills_no_vector, unvectorised
from inductor_ext.lowerings.common.ir_builders import inlined, tensor
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides
from inductor_ext.lowerings.common.producers import is_computed, operations
from inductor_ext.lowerings.common.rounding import as_stored, unmerged
from inductor_ext.lowerings.softmax.cases import SoftmaxCase

# These operations give the same result in scalar code and in vector code.
_EXACT = {
    *("constant", "index_expr", "indirect_indexing", "masked", "where", "abs", "neg", "relu", "maximum", "minimum"),
    *("add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "logical_not", "bitwise_not"),
}


def softmax(case: SoftmaxCase) -> ir.TensorBox:
    x = case.x
    # Each pass over a row must see the same scores, or the row's maximum does not cancel. One pass may take a buffer's
    # values from the registers of the kernel that stores them, and another pass from memory.
    source = as_stored(x) if isinstance(storage_of(x), ir.ComputedBuffer) else inlined(x)
    scores = tensor(case.scores(source, is_fused=is_computed(x)))
    if (case.target.has_explicit_vectors or case.target.mixes_generators) and not operations(x) <= _EXACT:
        scores.realize()  # Otherwise two passes could round the scores differently, as vector code and scalar code do.
    return stock.to_dtype(_probabilities(case, scores), case.dtype)


def _probabilities(case: SoftmaxCase, scores: ir.TensorBox) -> ir.TensorBox:
    """Finds dead rows from their sum, which is zero for no other row."""
    target, dim, wide, lowest_is_overflow = case.target, case.dim, scores.get_dtype(), case.cast_may_overflow
    lowest = torch.finfo(wide).min
    # Keeping the scores and their exponentials spares computing them again. In the result's type they cost no memory,
    # since the result overwrites them. In a wider type they need a large buffer, unless the kernel can hold a row.
    keeps_steps = (wide == case.dtype and target.reuses_in_place) or not target.recomputes_long_rows
    if not keeps_steps and target.can_hold_row(scores.get_size()[dim]):
        freeze_layout(scores)
        keeps_steps = memory_strides(scores)[dim] == 1 or target.can_interleave_rows
    if keeps_steps:
        scores.mark_reuse(2)
    if target.has_explicit_vectors:
        freeze_layout(scores)
    is_scalar = target.has_explicit_vectors and fills_no_vector(target, memory_strides(scores)[dim])
    terms = stock.make_pointwise(unvectorised) if is_scalar else lambda values: values
    top = stock.reduce_amax(terms(scores), dim, keepdims=True)

    def weigh(score: Any, top: Any) -> Any:
        is_dead = ops.eq(top, ops.constant(-math.inf, wide))
        return ops.exp(ops.sub(score, ops.where(is_dead, ops.constant(0, wide), top)))

    def invert(total: Any, top: Any) -> Any:
        inverse, zero = ops.reciprocal(total), ops.constant(0, wide)
        if lowest_is_overflow:
            inverse = ops.where(ops.eq(top, ops.constant(lowest, wide)), ops.constant(float("nan"), wide), inverse)
        return ops.where(ops.eq(total, zero), zero, inverse)

    weights = stock.make_pointwise(weigh)(scores, stock.expand(top, scores.get_size()))
    if keeps_steps:
        weights.mark_reuse(2)
    scale = stock.make_pointwise(invert)(stock.sum_(terms(weights), dim, keepdims=True), top)
    probabilities = stock.mul(weights, scale)
    # On a GPU the product could merge, unrounded, with a consumer's subtraction, and ``p - p`` would not be zero.
    return tensor(unmerged(probabilities)) if target.fuses_multiply_add else probabilities
