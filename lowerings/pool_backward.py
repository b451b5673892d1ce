"""Lowers the pooling gradients as gathers: each input element sums over the bins that cover it.

There are no atomics, and the order of each sum is fixed, so the result is the same in every run.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, Identity

from inductor_ext._bins import Axis
from inductor_ext.codegen import target
from inductor_ext.codegen.arithmetic import compute_dtype, unravel
from inductor_ext.codegen.operations import register
from inductor_ext.codegen.triton.pool import ShareSum
from inductor_ext.codegen.triton.pool_backward import DenseGradient, SparseGradient
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.lowerings import neighbours, pool_choice, pool_tiled
from inductor_ext.lowerings.family import decide, leave_to_aten
from inductor_ext.lowerings.ir_helpers import Index, expression, inlined, reduce, tensor, wide_bias
from inductor_ext.lowerings.pool_forward import pooled_axes, why_portable
from inductor_ext.lowerings.pool_portable import Windows, area, needs_wide_division

# What the bin at an index of the output adds to the element at a position of its plane.
Share = Callable[[Index, Index], Any]

_WORTH_A_TABLE = 4  # input elements per table entry


def average(grad: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    if reason := pool_choice.average_backward(grad, axes):
        return leave_to_aten(reason, grad, plane, channels_last)
    load, wide = grad.make_loader(), compute_dtype(grad.get_dtype())

    def share(index: Index, position: Index) -> Any:
        value = ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype())
        return ops.truediv(value, area(grad, axes, index[-len(axes) :], wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    has_whole_rows = not target.uses_triton(grad.get_device_or_error()) and not channels_last
    if has_whole_rows and _worth_a_table(axes[:-1]):
        return _write(_look_up(grad, axes, share, whole_rows=True), axes, channels_last)
    if _worth_a_table(axes) and not all(axis.is_even for axis in axes) and not _overflows_int32(axes):
        return _write(_look_up(grad, axes, share), axes, channels_last)
    return _write(_gather_from_two(grad, axes, share), axes, channels_last)


def maximum(
    grad: ir.TensorBox, indices: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool
) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    if reason := pool_choice.max_backward(grad, axes):
        return leave_to_aten(reason, grad, indices, plane, channels_last)
    load, load_index, wide = grad.make_loader(), indices.make_loader(), compute_dtype(grad.get_dtype())
    plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])

    def share(index: Index, position: Index) -> Any:
        hit = ops.eq(load_index(index), ops.index_expr(sympy_dot(position, plane_strides), torch.int64))
        return ops.where(hit, ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype()), ops.constant(0, wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    gradient = _gather_from_two(grad, axes, share)
    if _is_sparse(axes) and not target.uses_triton(grad.get_device_or_error()):
        decide("Inductor IR", "few elements get a gradient, and the rest are zeroed")
        return _zero_and_overwrite(gradient, indices, axes, channels_last)
    if channels_last or not _is_sparse(axes):
        return _write(gradient, axes, channels_last)
    decide("Triton tile kernel", "few elements get a gradient, and the rest are zeroed")
    size = gradient.get_size()
    return launch(SparseGradient(gradient, inlined(indices), axes), size, range(len(size)), [gradient.dtype])[0]


def _zero_and_overwrite(
    gradient: ir.Pointwise, indices: ir.TensorBox, axes: Sequence[Axis], channels_last: bool
) -> ir.TensorBox:
    """Gathers at just the elements that an index names. Bins that name the same element store the same sum."""
    size, plane, load_index = gradient.get_size(), [axis.size for axis in axes], indices.make_loader()

    def element(index: Index) -> list[sympy.Expr]:
        last = ops.index_expr(sympy_product(plane) - 1, torch.int64)
        # The C++ generator vectorises no loop that holds an int16. Its vector gathers take several times as long.
        is_natural = ops.to_dtype(ops.ge(load_index(index), ops.constant(0, torch.int64)), torch.int16)
        inside = ops.minimum(ops.mul(load_index(index), ops.to_dtype(is_natural, torch.int64)), last)
        flat = ops.indirect_indexing(inside, sympy_product(plane), check=False, wrap_neg=False)
        return [*index[: -len(axes)], *unravel(sympy.sympify(flat), plane, range(len(plane)))]

    result: Any = stock.full(size, 0, dtype=gradient.dtype, device=gradient.device)
    result.realize()
    result.data.data.freeze_layout_with_fill_order(_memory_order(len(size), channels_last)[::-1])
    scatter = ir.Scatter(
        device=gradient.device,
        dtype=gradient.dtype,
        inner_fn=lambda index: gradient.inner_fn(element(index)),
        ranges=indices.get_size(),
        output_indexer=element,
    )
    register(ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(result), data=scatter))
    return result


def _is_sparse(axes: Sequence[Axis]) -> bool:
    """A gather at every element costs two loads for each bin that may cover it, so overlaps tip the balance early."""
    elements_per_bin = math.prod(target.hint(axis.size) / target.hint(axis.bins) for axis in axes)
    return elements_per_bin >= (8 if all(axis.is_even for axis in axes) else 2)


def _shrinks(axes: Sequence[Axis]) -> bool:
    """Whether no axis has more bins than elements. It is one guard for all axes, so it splits graphs in two at most."""
    return V.graph.sizevars.evaluate_expr(
        sympy.And(*(sympy.Le(axis.bins, axis.size) for axis in axes)), fallback_value=False
    )


def _stretches(axis: Axis) -> sympy.Expr:
    """How many runs of elements share their bins: each bin's own, and each overlap of two."""
    return axis.bins if axis.is_even else 2 * axis.bins - 1


def _worth_a_table(axes: Sequence[Axis]) -> bool:
    stretches, elements = sympy_product(map(_stretches, axes)), sympy_product([axis.size for axis in axes])
    return _WORTH_A_TABLE * target.hint(stretches) <= target.hint(elements)


def _covering(like: ir.IRNode, axis: Axis, position: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The first and the last bin that cover ``position``. On a shrinking axis there is none between them."""
    if axis.is_even:
        return (FloorDiv(position, axis.widest),) * 2
    first = position * axis.bins
    if needs_wide_division(like, axis):
        return _wide_quotient(first, axis.size), _wide_quotient(first + axis.bins - 1, axis.size)
    return axis.transposed().start(position), axis.transposed().end(position) - 1


def _bins_of_stretch(like: ir.IRNode, axis: Axis, stretch: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    if axis.is_even:
        return stretch, stretch
    halve = _wide_quotient if target.uses_triton(like.get_device_or_error()) else FloorDiv
    return halve(stretch, sympy.Integer(2)), halve(stretch + 1, sympy.Integer(2))


def _wide_quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    if dividend.is_number:
        return FloorDiv(dividend, divisor)
    bias = wide_bias(divisor)
    return FloorDiv(dividend + Identity(bias * divisor), divisor) - bias  # sympy would cancel a plain number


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
        return _sum_of_shares(
            grad.get_dtype(), share, batch, position, [_covering(grad, *each) for each in zip(axes, position)]
        )

    return expression(grad, _input_size(grad, axes), gather, grad.get_dtype())


def _look_up(grad: ir.TensorBox, axes: Sequence[Axis], share: Share, whole_rows: bool = False) -> ir.Pointwise:
    """An average's gradient is constant over each stretch, so a small table leaves one load per element.

    With ``whole_rows`` the table spells out the last axis, so that a CPU reads it in vectors.
    """
    rank = len(axes)
    packed, spelled = (axes[:-1], axes[-1:]) if whole_rows else (axes, [])

    def entry(index: Index) -> Any:
        covers = [_bins_of_stretch(grad, *each) for each in zip(packed, index[-rank:])]
        covers += [_covering(grad, axis, index[-1]) for axis in spelled]
        return _sum_of_shares(grad.get_dtype(), share, index[:-rank], (), covers)

    size = [*grad.get_size()[:-rank], *map(_stretches, packed), *(axis.size for axis in spelled)]
    table = tensor(expression(grad, size, entry, grad.get_dtype()))
    table.realize()
    load = table.make_loader()

    def gather(index: Index) -> Any:
        covers = [_covering(grad, *each) for each in zip(packed, index[-rank:])]
        stretches = [first if axis.is_even else first + last for axis, (first, last) in zip(packed, covers)]
        return load([*index[:-rank], *stretches, *(index[-1] for _ in spelled)])

    return expression(grad, _input_size(grad, axes), gather, grad.get_dtype())


def _gather_from_many(grad: ir.TensorBox, axes: Sequence[Axis], share: Share) -> ir.TensorBox:
    """With more bins than elements, this is a sum pool of the shares, with the roles of the two swapped."""
    rank, dtype, wide = len(axes), grad.get_dtype(), compute_dtype(grad.get_dtype())
    swapped = [axis.transposed() for axis in axes]
    if reason := why_portable(grad, swapped):
        decide("Inductor IR", reason)
        windows = Windows(grad, swapped)

        def term(index: Index, inner: Index) -> Any:
            return windows.read(lambda source: share(source, index[-rank:]), index, inner, 0.0)

        return stock.to_dtype(reduce(grad, "sum", wide, windows.result_size, windows.extent, term), dtype)
    size = [*grad.get_size(), *(axis.size for axis in axes)]
    shares = expression(grad, size, lambda index: share(index[:-rank], index[-rank:]), wide)
    return pool_tiled.pool([ShareSum], grad, shares, swapped)[0][0]


def _memory_order(rank: int, channels_last: bool) -> list[int]:
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def _write(gradient: ir.Pointwise, axes: Sequence[Axis], channels_last: bool) -> ir.TensorBox:
    if reason := _why_inline(gradient, axes, channels_last):
        decide("Inductor IR", reason)
        return tensor(gradient)
    decide("Triton tile kernel", "bins are worked out once for several planes")
    order = _memory_order(len(gradient.get_size()), channels_last)
    return launch(DenseGradient(gradient, axes, order), gradient.get_size(), order, [gradient.dtype])[0]


def _why_inline(gradient: ir.Pointwise, axes: Sequence[Axis], channels_last: bool) -> str | None:
    if not target.uses_triton(gradient.get_device_or_error()):
        return "the device's code generator is not Triton"
    if _overflows_int32(axes) or not all(axis.is_static for axis in axes):
        return None  # Inductor's own kernels would divide by symbolic sizes in 64 bits, for every element
    if channels_last:
        return "with channels last, one bin lookup serves a whole vector"
    readers = neighbours.readers(V.graph.current_node)
    if all(neighbours.is_pointwise(reader) or neighbours.is_reduction(reader) for reader in readers):
        return "its consumers compute it in place of a load"
    return None


def _overflows_int32(axes: Sequence[Axis]) -> bool:
    """Inductor's own Triton kernels multiply by constants in int32 whenever the tensors are small enough."""
    return any(axis.is_static and not axis.fits_int32 for axis in axes)
