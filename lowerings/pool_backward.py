"""Lowers the pooling gradients as gathers: each input element sums over the bins that cover it.

There are no atomics, and the order of each sum is fixed, so the result is the same in every run.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._bins import Axis
from inductor_ext.codegen.triton import pool_backward as kernels
from inductor_ext.codegen.triton import target
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.codegen.triton.tile_kernel import compute_dtype
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.family import decide
from inductor_ext.lowerings.ir_helpers import Index, expression, inlined, reduce, tensor
from inductor_ext.lowerings.pool_forward import overflows_int32, pooled_axes
from inductor_ext.lowerings.pool_portable import Windows

# What the bin at an index of the output adds to the element at a position of its plane.
Share = Callable[[Index, Index], Any]

_WORTH_A_TABLE = 4  # input elements per table entry
_SPARSE_RATIO = 8  # input elements per bin
_LARGEST_SPARSE_PLANE = 1 << 16


def average(grad: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    load, wide = grad.make_loader(), compute_dtype(grad.get_dtype())

    def share(index: Index, position: Index) -> Any:
        area = sympy_product([axis.width(each) for axis, each in zip(axes, index[-len(axes) :])])
        return ops.truediv(ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype()), ops.index_expr(area, wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    stretches = sympy_product([_stretches(axis) for axis in axes])
    worth_a_table = _WORTH_A_TABLE * target.hint(stretches) <= target.hint(sympy_product(plane))
    if worth_a_table and not all(map(_is_disjoint, axes)) and not overflows_int32(axes):
        return _write(_look_up(grad, axes, share), axes, None)
    return _write(_gather_from_two(grad, axes, share), axes, None)


def maximum(grad: ir.TensorBox, indices: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    load, load_index, wide = grad.make_loader(), indices.make_loader(), compute_dtype(grad.get_dtype())
    plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])

    def share(index: Index, position: Index) -> Any:
        hit = ops.eq(load_index(index), ops.index_expr(sympy_dot(position, plane_strides), torch.int64))
        return ops.where(hit, ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype()), ops.constant(0, wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    return _write(_gather_from_two(grad, axes, share), axes, inlined(indices))


def _shrinks(axes: Sequence[Axis]) -> bool:
    """Whether no axis has more bins than elements. It is one guard for all axes, so it splits graphs in two at most."""
    return V.graph.sizevars.evaluate_expr(
        sympy.And(*(sympy.Le(axis.bins, axis.size) for axis in axes)), fallback_value=False
    )


def _is_disjoint(axis: Axis) -> bool:
    return axis.is_even


def _stretches(axis: Axis) -> sympy.Expr:
    """How many runs of elements share their bins: each bin's own, and each overlap of two."""
    return axis.bins if axis.is_even else 2 * axis.bins - 1


def _covering(axis: Axis, position: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The first and the last bin that cover ``position``. On a shrinking axis there is none between them."""
    if axis.is_even:
        return (FloorDiv(position, axis.widest),) * 2
    return axis.transposed().start(position), axis.transposed().end(position) - 1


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


def _gather_from_two(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.Pointwise:
    def gather(index: Index) -> Any:
        batch, position = index[: -len(axes)], index[-len(axes) :]
        return _sum_of_shares(grad.get_dtype(), share, batch, position, list(map(_covering, axes, position)))

    return expression(grad, _input_size(grad, axes), gather, grad.get_dtype())


def _look_up(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.Pointwise:
    """An average's gradient is constant over each stretch, so a small table leaves one load per element."""
    rank = len(axes)

    def entry(index: Index) -> Any:
        covers = [
            (stretch, stretch) if axis.is_even else (FloorDiv(stretch, 2), FloorDiv(stretch + 1, 2))
            for axis, stretch in zip(axes, index[-rank:])
        ]
        return _sum_of_shares(grad.get_dtype(), share, index[:-rank], (), covers)

    table = tensor(expression(grad, [*grad.get_size()[:-rank], *map(_stretches, axes)], entry, grad.get_dtype()))
    table.realize()
    load = table.make_loader()

    def gather(index: Index) -> Any:
        covers = map(_covering, axes, index[-rank:])
        return load([*index[:-rank], *(first if axis.is_even else first + last for axis, (first, last) in zip(axes, covers))])

    return expression(grad, _input_size(grad, axes), gather, grad.get_dtype())


def _gather_from_many(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.TensorBox:
    """With more bins than elements, this is a sum pool of the shares, with the roles of the two swapped."""
    wide = compute_dtype(grad.get_dtype())
    windows = Windows(grad, [axis.transposed() for axis in axes])
    decide("Inductor IR", "some axis has more bins than elements")

    def term(index: Index, inner: Index) -> Any:
        return windows.read(lambda source: share(source, index[-len(axes) :]), index, inner, 0.0)

    total = reduce(grad, "sum", wide, windows.result_size, windows.extent, term).make_loader()
    return tensor(
        expression(grad, windows.result_size, lambda index: ops.to_dtype(total(index), grad.get_dtype()), grad.get_dtype())
    )


def _write(gradient: ir.Pointwise, axes: Sequence[Axis], indices: ir.Pointwise | None) -> ir.TensorBox:
    order = neighbours.eager_order()
    size, dtype = gradient.get_size(), gradient.get_dtype()
    planar = [dim for dim in order if size[dim] != 1] == [dim for dim in range(len(size)) if size[dim] != 1]
    if reason := _why_portable(gradient, axes, planar):
        decide("Inductor IR", reason)
        return tensor(gradient)
    planes = target.hint(sympy_product(size[: -len(axes)]))
    plane_size = target.hint(sympy_product(size[-len(axes) :]))
    bins = target.hint(sympy_product([axis.bins for axis in axes]))
    program: kernels.TileProgram
    if indices is not None and planar and _SPARSE_RATIO * bins <= plane_size <= _LARGEST_SPARSE_PLANE:
        plan = kernels.plan_sparse(planes, plane_size, dtype.itemsize)
        decide("Triton tile kernel", f"few elements get a gradient, and the rest are zeroed; {plan}")
        program = kernels.SparseGradient(gradient, indices, axes, plan)
    else:
        plan = kernels.plan_dense(planes, plane_size, dtype.itemsize)
        decide("Triton tile kernel", f"bins are worked out once for several planes; {plan}")
        program = kernels.DenseGradient(gradient, axes, plan, list(range(len(size))) if planar else order)
    return launch(program, size, order, [dtype])[0]


def _why_portable(gradient: ir.Pointwise, axes: Sequence[Axis], planar: bool) -> str | None:
    if not target.uses_triton(gradient.get_device_or_error()):
        return "the device's code generator is not Triton"
    if overflows_int32(axes) or not all(axis.is_static for axis in axes):
        return None
    if not planar:
        return "with channels last, one bin lookup serves a whole vector"
    readers = list(neighbours.readers(V.graph.current_node))
    if all(neighbours.is_pointwise(reader) or neighbours.is_reduction(reader) for reader in readers):
        return "its consumers compute it in place of a load"
    return None
