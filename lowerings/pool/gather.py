"""The gradient of a pool that does not enlarge, as an expression: each element sums over the bins that cover it."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.lowerings.common.ir_builders import Index, expression
from inductor_ext.lowerings.pool.cases import Gradient, Share, is_worth_a_table, stretches
from inductor_ext.lowerings.pool.windows import inverse_area

# Gives an expression a buffer, in the layout of the gradient's result.
Store = Callable[[ir.Pointwise], ir.TensorBox]


def share_of(case: Gradient) -> Share:
    """Returns the function that says what a bin adds to the gradient of an element that it covers."""
    axes, dtype, load = case.axes, case.x.get_dtype(), case.x.make_loader()
    wide, load_index = compute_dtype(dtype), case.indices.make_loader() if case.indices is not None else None
    plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])

    def share(index: Index, position: Index) -> Any:
        if load_index is None:
            value = ops.to_dtype(load(index), wide, src_dtype=dtype)
            return ops.mul(value, inverse_area(axes, index[-len(axes) :], wide))
        hit = ops.eq(load_index(index), ops.index_expr(sympy_dot(position, plane_strides), torch.int64))
        return ops.where(hit, ops.to_dtype(load(index), wide, src_dtype=dtype), ops.constant(0, wide))

    return share


def gradient(case: Gradient, store: Store) -> ir.Pointwise:
    """Returns the gradient of a pool that does not enlarge. That of an average may read tables, which it stores."""
    grad, axes, share = case.x, case.axes, share_of(case)
    if case.indices is not None:
        return from_bins(grad, axes, share)
    needs_table = not case.is_even
    by_dim = dict(enumerate(axes, -len(axes)))
    if case.target.prefers_contiguous_loops and not case.writes_channels_last and is_worth_a_table(axes[:-1]):
        # A second table spells out whole rows, which a CPU then copies in vectors.
        rows = _look_up(store(_stretch_table(grad, axes, share)), {-1: by_dim.pop(-1)})
        return _look_up(store(rows), by_dim)
    if needs_table and is_worth_a_table(axes) and not case.overflows_int32:
        return _look_up(store(_stretch_table(grad, axes, share)), by_dim)
    if needs_table and not case.is_static:
        # The area of a symbolic bin takes divisions, so the share of each bin is computed once and stored.
        wide = compute_dtype(grad.get_dtype())
        shares = store(expression(grad, grad.get_size(), lambda index: share(index, ()), wide)).make_loader()
        return from_bins(grad, axes, lambda index, position: shares(index))
    return from_bins(grad, axes, share)


def _covering(axis: Axis, position: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Returns the first and the last bin that cover ``position``. No more than two do, on an axis that shrinks."""
    if axis.is_even:
        return (FloorDiv(position, axis.widest),) * 2
    return axis.transposed().start(position), axis.transposed().end(position) - 1


def _bins_of_stretch(axis: Axis, stretch: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    if axis.is_even:
        return stretch, stretch
    return FloorDiv(stretch, 2), FloorDiv(stretch + 1, 2)


def _input_size(grad: ir.TensorBox, axes: Sequence[Axis]) -> list[sympy.Expr]:
    return [*grad.get_size()[: -len(axes)], *(axis.size for axis in axes)]


def _sum_of_shares(
    dtype: torch.dtype, share: Share, batch: Index, position: Index, covers: Sequence[tuple[sympy.Expr, sympy.Expr]]
) -> Any:
    wide, terms = compute_dtype(dtype), []
    for corner in itertools.product(*(range(1 if first == last else 2) for first, last in covers)):
        term = share([*batch, *(cover[side] for cover, side in zip(covers, corner))], position)
        for (first, last), side in zip(covers, corner):
            if side:
                distinct = ops.ne(ops.index_expr(first, torch.int32), ops.index_expr(last, torch.int32))
                term = ops.where(distinct, term, ops.constant(0, wide))
        terms.append(term)
    return ops.to_dtype(functools.reduce(ops.add, terms), dtype, src_dtype=wide)


def from_bins(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.Pointwise:
    def gather(index: Index) -> Any:
        batch, position = index[: -len(axes)], index[-len(axes) :]
        return _sum_of_shares(
            grad.get_dtype(), share, batch, position, [_covering(*each) for each in zip(axes, position)]
        )

    return expression(grad, _input_size(grad, axes), gather, grad.get_dtype())


def _stretch_table(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.Pointwise:
    """Returns the gradient of an average for each stretch. It is constant there, so each element needs one load."""

    def entry(index: Index) -> Any:
        covers = [_bins_of_stretch(*each) for each in zip(axes, index[-len(axes) :])]
        return _sum_of_shares(grad.get_dtype(), share, index[: -len(axes)], (), covers)

    return expression(grad, [*grad.get_size()[: -len(axes)], *map(stretches, axes)], entry, grad.get_dtype())


def _look_up(table: ir.TensorBox, axes: Mapping[int, Axis]) -> ir.Pointwise:
    """Expands ``table`` from stretches to elements, along the dimensions that are the keys of ``axes``."""
    load, size = table.make_loader(), list(table.get_size())
    for dim, axis in axes.items():
        size[dim] = axis.size

    def gather(index: Index) -> Any:
        entry = list(index)
        for dim, axis in axes.items():
            first, last = _covering(axis, index[dim])
            entry[dim] = first if axis.is_even else first + last
        return load(entry)

    return expression(table, size, gather, table.get_dtype())
