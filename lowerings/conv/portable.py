"""Conv1d and its weight gradient as Inductor IR, for any code generator."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv.plan import SHORT_FILTER, UNROLLED_TAPS
from inductor_ext.lowerings.common.cpp_workarounds import fills_no_vector
from inductor_ext.lowerings.common.ir_builders import (
    Index,
    expression,
    inlined,
    realized,
    reduce,
    stored,
    tensor,
    widened,
)
from inductor_ext.lowerings.common.layouts import freeze_layout
from inductor_ext.lowerings.common.producers import store_if_repeated
from inductor_ext.lowerings.conv.cases import Forward, WeightGradientCase, needs_padded_copy, rereads


def _padded(x: ir.Pointwise, index: Index, lowest: sympy.Expr, highest: sympy.Expr) -> Any:
    """Reads ``x`` at ``index``, or zero past the ends of the row. The position lies within the two given bounds."""
    position, length, sizes = ops.index_expr(index[2], torch.int64), x.get_size()[2], V.graph.sizevars
    tests = [] if sizes.statically_known_geq(lowest, 0) else [ops.ge(position, ops.constant(0, torch.int64))]
    if not sizes.statically_known_lt(highest, length):
        tests.append(ops.lt(position, ops.index_expr(length, torch.int64)))
    if not tests:
        return widened(x, index)
    return ops.masked(functools.reduce(ops.and_, tests), lambda: widened(x, index), 0.0)


def _input(x: ir.Pointwise, conv: Filter, length: sympy.Expr, index: Index, tap: sympy.Expr) -> Any:
    first, last = (tap, tap) if tap.is_number else (0, conv.taps - 1)
    bounds = sympy.sympify(conv.position(0, first)), conv.position(length - 1, last)
    return _padded(x, [*index[:2], conv.position(index[2], tap)], *bounds)


def _reader(
    x: ir.Pointwise, conv: Filter, length: sympy.Expr, channels_last: bool
) -> Callable[[Index, sympy.Expr], Any]:
    """Returns a function that loads the input which a tap multiplies for a given output.

    It may read a padded copy of the input, which has one row for each phase of the stride.
    """
    if not needs_padded_copy(x, conv):
        return functools.partial(_input, x, conv, length)
    steps = length + (conv.taps - 1) * conv.dilation // conv.stride
    bounds = sympy.Integer(-conv.left), steps * conv.stride - 1 - conv.left

    def element(index: Index) -> Any:
        value = _padded(x, [*index[:2], index[3] * conv.stride + index[2] - conv.left], *bounds)
        return ops.to_dtype(value, x.dtype, src_dtype=compute_dtype(x.dtype))

    size = [*x.get_size()[:2], sympy.Integer(conv.stride), steps]
    staged = inlined(stored(expression(x, size, element, x.dtype), (0, 2, 3, 1) if channels_last else range(4)))

    def read(index: Index, tap: sympy.Expr) -> Any:
        offset = tap * conv.dilation
        phase, step = ModularIndexing(offset, 1, conv.stride), FloorDiv(offset, sympy.Integer(conv.stride))
        return widened(staged, [*index[:2], phase, index[2] + step])

    return read


def convolution(case: Forward) -> ir.TensorBox:
    store_if_repeated(case.x, rereads(case.conv))
    (x, weight, *bias), size, conv = map(inlined, case.operands), case.size, case.conv
    freeze_layout(case.x)
    channels_last = case.is_channels_last
    wide, read = compute_dtype(x.dtype), _reader(x, conv, size[2], channels_last)
    in_vectors = case.target.computes_in_vectors
    if channels_last and (in_vectors or case.target.has_explicit_vectors):
        weight = inlined(stored(weight, (1, 2, 0)))  # Otherwise each vector of channels would gather its weights.

    def factors(index: Index, inner: Index) -> tuple[Any, Any]:
        (batch, channel, output), (member, tap) = index, map(sympy.sympify, inner)
        value = read([batch, conv.input_channel(channel, member, size[1]), output], tap)
        return value, widened(weight, [channel, member, tap])

    def term(index: Index, inner: Index) -> Any:
        return ops.mul(*factors(index, inner))

    def unrolled(index: Index) -> Any:
        first, *others = itertools.product(range(conv.group_inputs), range(conv.taps))
        total = term(index, first)
        for pair in others:
            total = ops.fma(*factors(index, pair), total) if in_vectors else ops.add(total, term(index, pair))
        return total

    over = [sympy.Integer(conv.group_inputs), sympy.Integer(conv.taps)]
    most_unrolled = UNROLLED_TAPS if in_vectors or needs_padded_copy(x, conv) else SHORT_FILTER
    total = unrolled if conv.terms <= most_unrolled else reduce(x, "sum", wide, size, over, term).make_loader()

    def output(index: Index) -> Any:
        value = functools.reduce(ops.add, [total(index), *(widened(each, index[1:2]) for each in bias)])
        return ops.to_dtype(value, x.dtype, src_dtype=wide)

    return realized(tensor(expression(x, size, output, x.dtype)))


def weight_gradient(case: WeightGradientCase) -> tuple[ir.TensorBox, ...]:
    (x, grad), conv, target = case.paired_sources(), case.conv, case.target
    if target.prefers_contiguous_loops:
        freeze_layout(case.x)
    channels_last = target.prefers_contiguous_loops and case.is_channels_last
    (batch, channels, length), wide = grad.get_size(), compute_dtype(x.dtype)
    # With several outputs in a group, a padded copy would repeat each input for every one of them.
    read = (
        _reader(x, conv, length, channels_last)
        if conv.group_outputs == 1
        else functools.partial(_input, x, conv, length)
    )

    def sums(taps: range) -> ir.TensorBox:
        def term(index: Index, inner: Index) -> Any:
            element = [inner[0], index[0], inner[1]]
            return ops.mul(widened(grad, element), read(element, sympy.sympify(taps.start + index[1])))

        return reduce(x, "sum", wide, [channels, sympy.Integer(len(taps))], [batch, length], term)

    if not channels_last and fills_no_vector(target, conv.taps):
        # One reduction for all the taps would be scalar. Separate ones are vectorised along the row, and share a loop.
        taps = _side_by_side([sums(range(tap, tap + 1)) for tap in range(conv.taps)])
    else:
        taps = sums(range(conv.taps))
    return case.results(taps, stock.sum_(tensor(grad), [0, 2], dtype=wide))


def _side_by_side(columns: Sequence[ir.TensorBox]) -> ir.TensorBox:
    """Concatenates ``columns``. Stock's ``cat`` cannot do it, since it assumes that the current node is a ``cat``."""
    first, loaders = columns[0], [column.make_loader() for column in columns]

    def element(index: Index) -> Any:
        value, at = loaders[0]([index[0], sympy.S.Zero]), ops.index_expr(index[1], torch.int32)
        for number, load in enumerate(loaders[1:], 1):
            value = ops.where(ops.eq(at, ops.constant(number, torch.int32)), load([index[0], sympy.S.Zero]), value)
        return value

    return tensor(expression(first, [first.get_size()[0], sympy.Integer(len(columns))], element, first.get_dtype()))
