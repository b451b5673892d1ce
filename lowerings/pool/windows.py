"""The windows of an adaptive pool in Inductor IR: which elements they read, and how many they hold."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import Min

from inductor_ext.codegen.common.arithmetic import ceil_div
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.common.windows.protocol import all_hold
from inductor_ext.lowerings.common.ir_builders import Index, Loader


class Windows:
    """The windows over the trailing dimensions of ``x``, all padded to the size of the largest."""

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
        taps = map(Axis.tap, self.axes, index[self.batch_rank :], map(sympy.sympify, inner))
        if (inside := all_hold(tap.inside for tap in taps)) is None:
            return load(self.element(index, inner))
        return ops.masked(inside, lambda: load(self.element(index, inner)), padding)


class InsetWindows(Windows):
    """Windows that are moved back from the end of their axis until they fit, so that no load needs a mask.

    In explicit vector code, a masked load of half-precision values is a scalar loop.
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
                depth = ops.sub(axis.integer(sympy.sympify(step)), axis.integer(start - origin))
                tests.append(ops.lt(ops.mul(depth, axis.integer(axis.bins)), axis.computed_reach(each)))
                tests += [] if fits else [ops.ge(depth, axis.integer(sympy.S.Zero))]
        if not tests:
            return load(element)
        return ops.where(functools.reduce(ops.and_, tests), load(element), ops.constant(padding, self._x.get_dtype()))


def overlaps_previous(axis: Axis, index: sympy.Expr) -> Any:
    """Whether the first element of bin ``index`` is also the last of the bin before it."""
    return ops.ne(axis.computed_reach(index), axis.integer(axis.size))


def area(axes: Sequence[Axis], bins: Index, dtype: torch.dtype) -> Any:
    """Returns the number of elements in the window of ``bins``."""
    factors = [ops.index_expr(sympy_product([axis.widest for axis in axes if axis.is_uniform]), dtype)]
    for axis, index in zip(axes, bins):
        if not axis.is_uniform and not axis.is_static:
            factors.append(ops.index_expr(ceil_div(axis.reach(index), axis.bins), dtype))
        elif not axis.is_uniform:
            rounded_up = ops.add(axis.computed_reach(index), axis.integer(axis.bins - 1))
            factors.append(ops.to_dtype(ops.truncdiv(rounded_up, axis.integer(axis.bins)), dtype))
    return functools.reduce(ops.mul, factors)


def inverse_area(axes: Sequence[Axis], bins: Index, dtype: torch.dtype) -> Any:
    """Returns 1 / ``area``, with one division at most."""
    if not all(axis.is_static for axis in axes):
        return ops.reciprocal(area(axes, bins, dtype))
    factors = [ops.constant(1 / math.prod(axis.narrowest for axis in axes if axis.is_uniform), dtype)]
    factors += [axis.inverse_width(index, dtype) for axis, index in zip(axes, bins) if not axis.is_uniform]
    return functools.reduce(ops.mul, factors)
