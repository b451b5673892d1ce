"""Lets the pools of one input share a pass over it.

If one number of bins divides another, each coarse bin is the union of some fine ones. So one kernel pools into the
finest bins, and small kernels make the coarser results from its outputs.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPool, MaxPoolWithIndices, Pool
from inductor_ext.codegen.triton.pool.shared_kernels import PieceSums, pieces
from inductor_ext.lowerings.common.ir_builders import Index, inlined, realized, reduce, tensor
from inductor_ext.lowerings.common.rounding import as_stored
from inductor_ext.lowerings.common.winners import winner
from inductor_ext.lowerings.pool import triton
from inductor_ext.lowerings.pool.cases import Forward
from inductor_ext.lowerings.pool.reductions import means
from inductor_ext.lowerings.pool.windows import overlaps_previous

_LARGE = 1 << 23  # Reading fewer bytes than this again takes no longer than launching another kernel.
# Sharing a pass pays if the fine results, which are written and read again, are this many times smaller than the input.
_INPUT_BYTES_PER_TABLE_BYTE = 4


Results = Sequence[ir.TensorBox]

_lowered: weakref.WeakKeyDictionary[Any, dict[fx.Node, Results]] = weakref.WeakKeyDictionary()


def is_lowered(case: Forward) -> bool:
    """Whether the kernel of an earlier pool has already computed this one."""
    return case.node in _lowered.get(V.graph, {})


def results(case: Forward, siblings: Sequence[Forward]) -> Results:
    """Returns the results of ``case``, and lowers with it those of its ``siblings`` that can share its pass."""
    x, lowered = case.x, _lowered.setdefault(V.graph, {})
    if not is_lowered(case):
        waiting = [each for each in siblings if not is_lowered(each)]
        candidates = [each for each in waiting if _serves(x, each, case)]
        finest = max(candidates, key=lambda each: hint(sympy_product(each.bins)))
        lowered.update(_lower_together(x, finest, [each for each in waiting if _serves(x, finest, each)]))
    return lowered[case.node]


def _serves(x: ir.TensorBox, fine: Forward, coarse: Forward) -> bool:
    """Whether ``coarse`` can be computed from the results of ``fine``, and that is faster than a pass of its own."""
    if fine.bins == coarse.bins:
        return True
    window_bytes = x.get_dtype().itemsize * math.prod(hint(axis.size) / hint(axis.bins) for axis in fine.axes)
    table_bytes = compute_dtype(x.get_dtype()).itemsize * (len(pieces(fine.axes)) if coarse.kind is AvgPool else 3)
    return (
        all(many.is_number and few.is_number and many % few == 0 for many, few in zip(fine.bins, coarse.bins))
        and window_bytes >= _INPUT_BYTES_PER_TABLE_BYTE * table_bytes
        and hint(x.get_numel()) * x.get_dtype().itemsize >= _LARGE
    )


def _lower_together(x: ir.TensorBox, finest: Forward, group: Sequence[Forward]) -> Iterator[tuple[fx.Node, Results]]:
    """Lowers the whole group. Each pool gets buffers of its own, since a later node may change a result in place."""
    wanted = {PieceSums if each.kind is AvgPool and each.bins != finest.bins else each.kind for each in group}
    preferred: list[list[type[Pool]]] = [[PieceSums, AvgPool], [MaxPoolWithIndices, MaxPool]]
    kinds = [next(filter(wanted.__contains__, each)) for each in preferred if wanted.intersection(each)]
    source = as_stored(x) if MaxPoolWithIndices in wanted else inlined(x)
    # The kernel takes the layout of its results from the current node, which may be a coarser pool.
    with ir.IRNode.current_origins(OrderedSet(each.node for each in group)), V.graph.set_current_node(finest.node):
        outputs = triton.pool(kinds, x, source, finest.axes)
    taken = set()
    for member in group:
        is_average, count = member.kind is AvgPool, 1 + (member.kind is MaxPoolWithIndices)
        fine = outputs[0 if is_average else -1]
        with ir.IRNode.current_origins(OrderedSet([member.node])):
            if member.bins != finest.bins:
                own = _Merge(x, finest.axes, member.axes).results(member.kind, *fine)
            else:
                own = [realized(tensor(inlined(each))) if is_average in taken else each for each in fine[:count]]
                taken.add(is_average)
        yield member.node, own


class _Merge:
    """Computes a coarse pool by reducing over the fine windows that make up each of its windows."""

    def __init__(self, x: ir.TensorBox, fine: Sequence[Axis], coarse: Sequence[Axis]) -> None:
        self._x = x
        self._fine = fine
        self._coarse = coarse
        self._rank = len(fine)
        self._ratios = [many.bins // few.bins for many, few in zip(fine, coarse)]
        self._size = [*x.get_size()[: -self._rank], *(axis.bins for axis in coarse)]

    def results(self, kind: type[Pool], values: ir.TensorBox, *others: ir.TensorBox) -> Results:
        if kind is AvgPool:
            return [self._average(others)]
        if kind is MaxPoolWithIndices:
            readers = self._reader(values), self._reader(*others)
            return winner(values, self._size, self._ratios, *readers, torch.int64)
        return [realized(reduce(self._x, "max", values.get_dtype(), self._size, self._ratios, self._reader(values)))]

    def _average(self, sums: Sequence[ir.TensorBox]) -> ir.TensorBox:
        wide = sums[0].get_dtype()

        def unshared(index: Index, inner: Index) -> Any:
            window, terms = self._window(index, inner), []
            for piece, each in zip(pieces(self._fine), sums):
                term = each.make_loader()(window)
                for axis, is_head, position, step in zip(self._fine, piece, window[-self._rank :], inner):
                    if is_head:
                        follows = ops.ne(ops.index_expr(step, torch.int32), ops.constant(0, torch.int32))
                        is_counted = ops.and_(follows, overlaps_previous(axis, position))
                        term = ops.where(is_counted, ops.constant(0, wide), term)
                terms.append(term)
            return functools.reduce(ops.add, terms)

        totals = reduce(self._x, "sum", wide, self._size, self._ratios, unshared)
        return realized(means(totals, self._coarse, self._x.get_dtype()))

    def _reader(self, fine: ir.TensorBox) -> Callable[[Index, Index], Any]:
        return lambda index, inner: fine.make_loader()(self._window(index, inner))

    def _window(self, index: Index, inner: Index) -> list[sympy.Expr]:
        bins = (each * ratio + step for each, ratio, step in zip(index[-self._rank :], self._ratios, inner))
        return [*index[: -self._rank], *bins]
