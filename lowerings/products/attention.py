"""Lowers the CPU's SDPA to two matrix products with a softmax between them, all in float32."""

import math
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V, ops

from inductor_ext.lowerings.common.ir_builders import Index, expression, in_compute_dtype, realized, tensor
from inductor_ext.lowerings.products.matrices import finished, multiplied


def _scores(products: ir.TensorBox, scale: float, is_causal: bool, mask: ir.TensorBox | None) -> ir.TensorBox:
    load, size = products.make_loader(), products.get_size()
    added = None if mask is None else in_compute_dtype(stock.expand(mask, size))

    def score(index: Index) -> Any:
        value = ops.mul(load(index), ops.constant(scale, torch.float32))
        if is_causal:
            query, key = (ops.index_expr(each, torch.int64) for each in index[-2:])
            value = ops.where(ops.le(key, query), value, ops.constant(-math.inf, torch.float32))
        return value if added is None else ops.add(value, added.inner_fn(index))

    return realized(tensor(expression(products, size, score, torch.float32)))


def _unless_equal(x: ir.TensorBox, special: float, replacement: float) -> ir.TensorBox:
    def replaced(value: Any) -> Any:
        is_special = ops.eq(value, ops.constant(special, torch.float32))
        return ops.where(is_special, ops.constant(replacement, torch.float32), value)

    return stock.make_pointwise(replaced)(x)


def lower(
    q: ir.TensorBox, k: ir.TensorBox, v: ir.TensorBox, is_causal: bool, mask: ir.TensorBox | None, scale: float | None
) -> tuple[ir.TensorBox, ir.TensorBox]:
    """Returns the output and the logarithm of each row's sum. Both are zero for a dead row, as in eager."""
    if scale is None:
        scale = V.graph.sizevars.guard_int(q.get_size()[-1]) ** -0.5
    products = multiplied(q, stock.permute(k, [0, 1, 3, 2]), "its product of queries and keys")
    scores = _scores(products, scale, is_causal, mask)
    top = _unless_equal(stock.reduce_amax(scores, 3, keepdims=True), -math.inf, 0)
    weights = realized(stock.exp(stock.sub(scores, top)))
    total = _unless_equal(stock.sum_(weights, 3, keepdims=True), 0, 1)
    output = stock.div(multiplied(weights, v, "its product of weights and values"), total)
    return realized(finished(output, None, q.get_dtype())), stock.squeeze(
        stock.add(top, stock.lowerings[torch.ops.aten.log](total)), 3
    )
