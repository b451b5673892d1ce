"""The gradient of a shrinking pool as an expression: each element adds the shares of the bins that cover it."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._bins import Axis
from inductor_ext.codegen.arithmetic import compute_dtype
from inductor_ext.lowerings.ir_helpers import Index, expression

# What the bin at an index of the output adds to the element at a position of its plane.
Share = Callable[[Index, Index], Any]


def stretches(axis: Axis) -> sympy.Expr:
    """How many runs of elements share their bins: each bin's own, and each overlap of two."""
    return axis.bins if axis.is_even else 2 * axis.bins - 1


def _covering(axis: Axis, position: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The first and the last bin that cover ``position``. On a shrinking axis there is none between them."""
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


def stretch_table(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.Pointwise:
    """An average's gradient is constant over each stretch, so a small table leaves one load per element."""

    def entry(index: Index) -> Any:
        covers = [_bins_of_stretch(*each) for each in zip(axes, index[-len(axes) :])]
        return _sum_of_shares(grad.get_dtype(), share, index[: -len(axes)], (), covers)

    return expression(grad, [*grad.get_size()[: -len(axes)], *map(stretches, axes)], entry, grad.get_dtype())


def look_up(table: ir.TensorBox, axes: Mapping[int, Axis]) -> ir.Pointwise:
    """``table`` with elements in place of stretches, along the dimensions that are the keys of ``axes``."""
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
