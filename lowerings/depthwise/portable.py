"""Depthwise filters and their gradients as Inductor IR, for any code generator."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Tap, Window
from inductor_ext.codegen.common.windows.protocol import all_hold
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, realized, reduce, tensor, widened
from inductor_ext.lowerings.common.producers import store_if_repeated
from inductor_ext.lowerings.depthwise.cases import Filtered, WeightGradientCase


def _taps(windows: Sequence[Window], outputs: Index, steps: Index) -> list[Tap]:
    return [window.tap(*map(sympy.sympify, place)) for window, *place in zip(windows, outputs, steps)]


def _or_zero(source: ir.Pointwise, index: Index, taps: Sequence[Tap]) -> Any:
    """Reads ``source`` if all of ``taps`` exist, and else gives zero."""
    inside = all_hold(tap.inside for tap in taps)
    return widened(source, index) if inside is None else ops.masked(inside, lambda: widened(source, index), 0.0)


def filtered(case: Filtered) -> ir.TensorBox:
    over = [sympy.Integer(case.group_inputs), *(window.widest for window in case.windows)]
    store_if_repeated(case.x, int(sympy.prod(over[1:])) * case.group_outputs)
    x, weight, wide = inlined(case.x), inlined(case.weight), compute_dtype(case.x.get_dtype())

    def term(index: Index, inner: Index) -> Any:
        taps = _taps(case.windows, index[2:], inner[1:])
        channel = sympy.sympify(index[1] * case.group_inputs + inner[0])
        value = _or_zero(x, [index[0], FloorDiv(channel, case.group_outputs), *(tap.position for tap in taps)], taps)
        # In a gradient, a tap that does not exist has no weight either.
        factor = _or_zero(weight, [channel, sympy.S.Zero, *(tap.number for tap in taps)], taps * case.is_gradient)
        return ops.mul(value, factor)

    total = reduce(x, "sum", wide, case.size, over, term).make_loader()
    bias = None if case.bias is None else inlined(case.bias)

    def output(index: Index) -> Any:
        value = total(index) if bias is None else ops.add(total(index), widened(bias, index[1:2]))
        return ops.to_dtype(value, x.dtype, src_dtype=wide)

    return realized(tensor(expression(x, case.size, output, x.dtype)))


def weight_gradient(case: WeightGradientCase) -> tuple[ir.TensorBox, ...]:
    for operand in (case.x, case.grad):
        store_if_repeated(operand, int(sympy.prod(case.weight_size[2:])))
    x, grad, wide = inlined(case.x), inlined(case.grad), compute_dtype(case.x.get_dtype())

    def term(index: Index, inner: Index) -> Any:
        taps, channel = _taps(case.windows, inner[1:], index[2:]), sympy.sympify(index[0])
        value = _or_zero(x, [inner[0], FloorDiv(channel, case.group_outputs), *(tap.position for tap in taps)], taps)
        return ops.mul(value, widened(grad, [inner[0], channel, *inner[1:]]))

    batch, _, *plane = case.size
    of_weight = reduce(x, "sum", wide, case.weight_size, [batch, *plane], term)
    of_bias = stock.sum_(case.grad, [0, *range(2, len(case.size))], dtype=wide)
    return tuple(stock.to_dtype(each, x.dtype) for each in (of_weight, of_bias))
