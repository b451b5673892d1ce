"""Adaptive pooling as Inductor IR, for any rank and any code generator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import Min

from inductor_ext._bins import Axis, ceil_div
from inductor_ext.codegen.arithmetic import compute_dtype
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.codegen.target import generator, hint, uses_triton
from inductor_ext.lowerings.ir_helpers import Index, Loader, expression, inlined, realized, reduce, tensor
from inductor_ext.lowerings.neighbours import memory_strides, operation_count

_TALL = 8  # rows; the folded columns then take at most a quarter of the input's bytes
_FEW_OPERATIONS = 8
_WIDE = 16  # elements, which fill a vector


class Windows:
    """The windows of the trailing dimensions, all padded to the size of the largest."""

    def __init__(self, x: ir.IRNode, axes: Sequence[Axis]) -> None:
        self._x = x
        self.axes = axes
        self.batch_rank = len(x.get_size()) - len(axes)
        self.result_size = [*x.get_size()[: self.batch_rank], *(axis.bins for axis in axes)]
        self.extent = [axis.widest for axis in axes]

    def element(self, index: Index, inner: Index) -> list[sympy.Expr]:
        starts = [axis.start(each) for axis, each in zip(self.axes, index[self.batch_rank :])]
        return [*index[: self.batch_rank], *(start + step for start, step in zip(starts, inner))]

    def read(self, load: Loader, index: Index, inner: Index, padding: float) -> Any:
        tests = [
            ops.lt(_integer(axis, step * axis.bins), _reach(axis, each))
            for axis, each, step in zip(self.axes, index[self.batch_rank :], map(sympy.sympify, inner))
            if not axis.is_uniform and not (step.is_number and step < axis.narrowest)
        ]
        if not tests:
            return load(self.element(index, inner))
        return ops.masked(functools.reduce(ops.and_, tests), lambda: load(self.element(index, inner)), padding)


class _InsetWindows(Windows):
    """Windows that are moved back from the end of their axis until they fit, so that no load needs a mask.

    In C++ a masked load of half precision is a scalar loop.
    """

    def __init__(self, x: ir.IRNode, axes: Sequence[Axis]) -> None:
        super().__init__(x, axes)
        self.extent = [axis.widest if axis.is_uniform else Min(axis.widest, axis.size) for axis in axes]

    def read(self, load: Loader, index: Index, inner: Index, padding: float) -> Any:
        element, tests = list(index[: self.batch_rank]), []
        for axis, extent, each, step in zip(self.axes, self.extent, index[self.batch_rank :], inner):
            start = axis.start(each)
            fits = axis.is_uniform or (axis.is_static and axis.start(axis.bins - 1) + extent <= axis.size)
            origin = start if fits else Min(start, axis.size - extent)
            element.append(origin + step)
            if not axis.is_uniform:
                depth = ops.sub(_integer(axis, sympy.sympify(step)), _integer(axis, start - origin))
                tests.append(ops.lt(ops.mul(depth, _integer(axis, axis.bins)), _reach(axis, each)))
                tests += [] if fits else [ops.ge(depth, _integer(axis, sympy.S.Zero))]
        if not tests:
            return load(element)
        return ops.where(functools.reduce(ops.and_, tests), load(element), ops.constant(padding, self._x.get_dtype()))


def _integer(axis: Axis, value: sympy.Expr) -> Any:
    return ops.index_expr(value, torch.int32 if axis.fits_int32 else torch.int64)


def _reach(axis: Axis, index: sympy.Expr) -> Any:
    """``Axis.reach``, kept out of sympy where it is computed in int32.

    Inductor evaluates an index expression that repeats along a dimension on the flat index of the whole tensor, where
    its products can overflow.
    """
    if not axis.is_static:
        return _integer(axis, axis.reach(index))
    product, bins = _integer(axis, index * axis.size), _integer(axis, axis.bins)
    return ops.add(ops.sub(product, ops.mul(ops.truncdiv(product, bins), bins)), _integer(axis, axis.size))


def overlaps_previous(axis: Axis, index: sympy.Expr) -> Any:
    """Whether the first element of bin ``index`` is also the last of the bin before it."""
    return ops.ne(_reach(axis, index), _integer(axis, axis.size))


def area(axes: Sequence[Axis], bins: Index, dtype: torch.dtype) -> Any:
    """The number of elements in a window."""
    factors = [ops.index_expr(sympy_product([axis.widest for axis in axes if axis.is_uniform]), dtype)]
    for axis, index in zip(axes, bins):
        if not axis.is_uniform and not axis.is_static:
            factors.append(ops.index_expr(ceil_div(axis.reach(index), axis.bins), dtype))
        elif not axis.is_uniform:
            rounded_up = ops.add(_reach(axis, index), _integer(axis, axis.bins - 1))
            factors.append(ops.to_dtype(ops.truncdiv(rounded_up, _integer(axis, axis.bins)), dtype))
    return functools.reduce(ops.mul, factors)


def inverse_area(axes: Sequence[Axis], bins: Index, dtype: torch.dtype) -> Any:
    """A static axis has bins of at most two widths, so it needs no division."""
    if not all(axis.is_static for axis in axes):
        return ops.reciprocal(area(axes, bins, dtype))
    factors = [ops.constant(1 / math.prod(axis.narrowest for axis in axes if axis.is_uniform), dtype)]
    for axis, index in zip(axes, bins):
        if not axis.is_uniform:
            is_wide = ops.gt(_reach(axis, index), _integer(axis, axis.narrowest * axis.bins))
            wide, narrow = (ops.constant(1 / int(width), dtype) for width in (axis.widest, axis.narrowest))
            factors.append(ops.where(is_wide, wide, narrow))
    return functools.reduce(ops.mul, factors)


def fold(x: ir.Pointwise, axes: Sequence[Axis], kind: str, identity: float) -> ir.TensorBox:
    """Folding rows first keeps strided loads close together. Folding columns first vectorises tall, narrow windows."""
    *outer, last = axes
    if _is_far_strided(x, axes):
        rows = _fold_windows(x, [*(Axis(axis.size, axis.size) for axis in outer), last], kind, identity)
        return _fold_windows(inlined(rows), [*outer, Axis(last.bins, last.bins)], kind, identity)
    height = hint(sympy_product([axis.widest for axis in outer]))
    is_squat = generator(x.get_device_or_error()) == "cpp" and last.is_even and hint(last.widest) >= height
    is_tall = height >= _TALL and not is_squat
    is_wide = last.is_even and (last.bins == 1 or hint(last.widest) >= _WIDE)
    if uses_triton(x.get_device_or_error()) or not is_tall or is_wide or memory_strides(tensor(x))[-1] != 1:
        is_plain = all(axis.step is not None for axis in axes) and operation_count(x) <= _FEW_OPERATIONS
        return _fold_windows(x, axes, kind, identity, is_plain and not is_wide)
    columns = _fold_windows(x, [*outer, Axis(last.size, last.size)], kind, identity)
    return _fold_windows(inlined(columns), [last], kind, identity)


def _is_far_strided(x: ir.Pointwise, axes: Sequence[Axis]) -> bool:
    """Whether it is a large global pool with channels last, which C++ would walk whole for each vector of channels."""
    if any(axis.bins != 1 for axis in axes) or not is_worth_a_loop(x.get_device_or_error(), x.get_size()):
        return False
    *_, channels = x.get_size()[: -len(axes)]
    height, width = hint(sympy_product([axis.size for axis in axes[:-1]])), hint(axes[-1].size)
    is_large = min(height, width) >= _TALL and hint(channels) >= _WIDE
    return is_large and memory_strides(tensor(x), may_fix_layout=False)[-len(axes) - 1] == 1


def _fold_windows(
    x: ir.Pointwise, axes: Sequence[Axis], kind: str, identity: float, is_plain: bool = False
) -> ir.TensorBox:
    windows = (_InsetWindows if generator(x.get_device_or_error()) == "cpp" else Windows)(x, axes)

    def term(index: Index, inner: Index) -> Any:
        return windows.read(x.inner_fn, index, inner, identity)

    return reduce(x, kind, x.dtype, windows.result_size, windows.extent, term, has_plain_loads=is_plain)


def average(x: ir.Pointwise, axes: Sequence[Axis]) -> ir.TensorBox:
    wide = compute_dtype(x.dtype)
    widened = expression(x, x.get_size(), lambda index: ops.to_dtype(x.inner_fn(index), wide, src_dtype=x.dtype), wide)
    return means(fold(widened, axes, "sum", 0.0), axes, x.dtype)


def means(totals: ir.TensorBox, axes: Sequence[Axis], dtype: torch.dtype) -> ir.TensorBox:
    total, wide = totals.make_loader(), totals.get_dtype()

    def mean(index: Index) -> Any:
        quotient = ops.truediv(total(index), area(axes, index[-len(axes) :], wide))
        return ops.to_dtype(quotient, dtype, src_dtype=wide)

    return tensor(expression(totals, totals.get_size(), mean, dtype))


def maximum(x: ir.Pointwise, axes: Sequence[Axis]) -> ir.TensorBox:
    return fold(x, axes, "max", float("-inf"))


def winner(
    like: ir.IRNode,
    size: Sequence[sympy.Expr],
    over: Sequence[sympy.Expr],
    candidate: Callable[[Index, Index], Any],
    position: Callable[[Index, Index], Any],
    dtype: torch.dtype,
) -> tuple[ir.TensorBox, ir.TensorBox]:
    """The largest candidate, and the position that eager picks: the last NaN's, or else the first of the largest.

    Positions have the type ``dtype``. One integer maximum finds them, in which only a NaN has a rank of zero or more.
    """
    top = realized(reduce(like, "max", like.get_dtype(), size, over, candidate))

    def rank(index: Index, inner: Index) -> Any:
        value, at, lowest = candidate(index, inner), position(index, inner), torch.iinfo(dtype).min + 1
        of_number = ops.where(ops.eq(value, top.make_loader()(index)), ops.bitwise_not(at), ops.constant(lowest, dtype))
        return ops.where(ops.ne(value, value), at, of_number)

    best = reduce(like, "max", dtype, size, over, rank).make_loader()

    def chosen(index: Index) -> Any:
        return ops.to_dtype(ops.maximum(best(index), ops.bitwise_not(best(index))), torch.int64, src_dtype=dtype)

    return top, realized(tensor(expression(like, size, chosen, torch.int64)))


def maximum_with_indices(x: ir.Pointwise, axes: Sequence[Axis]) -> tuple[ir.TensorBox, ir.TensorBox]:
    """It reads each window twice. Padding follows the window's first element, so it never wins."""
    windows, plane = Windows(x, axes), [axis.size for axis in axes]
    dtype = torch.int32 if V.graph.sizevars.statically_known_lt(sympy_product(plane), 2**30) else torch.int64

    def candidate(index: Index, inner: Index) -> Any:
        return windows.read(x.inner_fn, index, inner, float("-inf"))

    def position(index: Index, inner: Index) -> Any:
        element = windows.element(index, inner)[windows.batch_rank :]
        return ops.to_dtype(
            ops.index_expr(sympy_dot(element, ir.FlexibleLayout.contiguous_strides(plane)), dtype), dtype
        )

    return winner(x, windows.result_size, windows.extent, candidate, position, dtype)
