"""Lowers a convolution to one matrix product for each group. Its rows are the output's positions."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.codegen.common.arithmetic import unravel
from inductor_ext.codegen.vulkan.product import Operand, Product
from inductor_ext.lowerings.common.ir_builders import widened
from inductor_ext.lowerings.common.layouts import is_channels_last, traced_result
from inductor_ext.lowerings.products.matrices import finished, in_memory, sums


def _input_position(
    output: sympy.Expr, tap: sympy.Expr, size: sympy.Expr, geometry: Sequence[int], transposed: bool
) -> tuple[sympy.Expr, list[Any]]:
    """Returns the position along one axis that a tap reads, and the conditions under which the input has it."""
    stride, padding, dilation = geometry

    def number(value: sympy.Expr) -> Any:
        return ops.index_expr(value, torch.int64)

    if not transposed:
        position = output * stride + tap * dilation - padding
        return position, [ops.ge(number(position), 0), ops.lt(number(position), number(size))] if padding else []
    spread = output + padding - tap * dilation
    tests = [ops.ge(number(spread), 0), ops.lt(number(spread), number(size * stride))]
    return FloorDiv(spread, stride), [*tests, ops.eq(number(ModularIndexing(spread, 1, stride)), 0)]


def lower(
    x: ir.TensorBox,
    weight: ir.TensorBox,
    bias: ir.TensorBox | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> ir.TensorBox:
    """Returns the result with its channels last, where four neighbouring columns of the product are one vector."""
    sizes, rank = V.graph.sizevars, len(x.get_size()) - 2
    batch, channels, *plane = map(sizes.simplify, ir.convert_shape_to_inductor(traced_result().shape))
    # ATen takes a list of one number for a list with that number on every axis.
    geometry = list(zip(*(sizes.guard_int_seq(each) * (rank // len(each)) for each in (stride, padding, dilation))))
    groups, inputs, outputs, *taps = map(
        sympy.Integer, sizes.guard_int_seq([groups, x.get_size()[1], channels, *weight.get_size()[2:]])
    )
    inputs, outputs = inputs // groups, outputs // groups
    source, filters = in_memory(x), in_memory(weight)
    channels_last = is_channels_last(x, rank)
    # The terms follow the input's order in memory.
    term_order = [*range(1, rank + 1), 0] if channels_last else range(rank + 1)

    def load_input(group: sympy.Expr, row: sympy.Expr, term: sympy.Expr) -> Any:
        image, *output = unravel(row, [batch, *plane], range(rank + 1))
        channel, *tap = unravel(term, [inputs, *taps], term_order)
        axes = [_input_position(*each, transposed) for each in zip(output, tap, x.get_size()[2:], geometry)]
        index = [image, group * inputs + channel, *(position for position, _ in axes)]
        if not (tests := [test for _, own in axes for test in own]):
            return widened(source, index)
        return ops.masked(functools.reduce(ops.and_, tests), lambda: widened(source, index), 0.0)

    def load_weight(group: sympy.Expr, column: sympy.Expr, term: sympy.Expr) -> Any:
        channel, *tap = unravel(term, [inputs, *taps], term_order)
        pair = [group * inputs + channel, column] if transposed else [group * outputs + column, channel]
        return widened(filters, [*pair, *tap])

    operands = Operand(load_input, channels_last), Operand(load_weight, not transposed)
    rows, terms = sympy_product([batch, *plane]), sympy_product([inputs, *taps])
    product = Product(groups, rows, outputs, terms, *operands, has_rows_first=True)
    result = finished(sums(x, product, [batch, *plane, groups * outputs], "the convolution"), bias, x.get_dtype())
    return stock.permute(result, [0, rank + 1, *range(1, rank + 1)])
