"""Lowers the pooling gradients as gathers: each input element sums over the bins that cover it.

There are no atomics, and the order of each sum is fixed, so the result is the same in every run.
"""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops

from inductor_ext._bins import Axis
from inductor_ext.codegen import target
from inductor_ext.codegen.arithmetic import compute_dtype, unravel
from inductor_ext.codegen.operations import register
from inductor_ext.codegen.triton.pool import ShareSum
from inductor_ext.codegen.triton.pool_backward import PLANES_PER_PROGRAM, DenseGradient, SparseGradient
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.lowerings import neighbours, pool_choice, pool_gather, pool_loops, pool_tiled
from inductor_ext.lowerings.family import decide
from inductor_ext.lowerings.ir_helpers import (
    Index,
    expression,
    inlined,
    memory_order,
    reduce,
    stored,
    tensor,
    unvectorised,
)
from inductor_ext.lowerings.pool_forward import pooled_axes, why_portable
from inductor_ext.lowerings.pool_portable import Windows, inverse_area

_WORTH_A_TABLE = 4  # input elements per table entry


def average(grad: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    if reason := pool_choice.average_backward(grad, axes):
        decide("C++ loop", reason)
        return pool_loops.backward("average_gradient", [grad], axes, channels_last)
    _store_if_costly(grad, axes)
    load, wide = grad.make_loader(), compute_dtype(grad.get_dtype())

    def share(index: Index, position: Index) -> Any:
        value = ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype())
        return ops.mul(value, inverse_area(axes, index[-len(axes) :], wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    by_dim = dict(enumerate(axes, -len(axes)))

    def kept(values: ir.Pointwise) -> ir.TensorBox:
        if target.uses_triton(grad.get_device_or_error()):
            return _dense_kernel(values, axes, channels_last)
        return stored(values, memory_order(len(grad.get_size()), channels_last))

    needs_table = not all(axis.is_even for axis in axes) and not (channels_last and _gathers_vectors(grad, axes))
    if not target.uses_triton(grad.get_device_or_error()) and not channels_last and _worth_a_table(axes[:-1]):
        # A second table spells out the rows, which a CPU then copies in vectors.
        rows = pool_gather.look_up(kept(pool_gather.stretch_table(grad, axes, share)), {-1: by_dim.pop(-1)})
        gradient = pool_gather.look_up(kept(rows), by_dim)
    elif needs_table and _worth_a_table(axes) and not _overflows_int32(axes):
        gradient = pool_gather.look_up(kept(pool_gather.stretch_table(grad, axes, share)), by_dim)
    elif needs_table and not all(axis.is_static for axis in axes):
        # The area of a symbolic bin takes divisions, which are so done once.
        shares = kept(expression(grad, grad.get_size(), lambda index: share(index, ()), wide)).make_loader()
        gradient = pool_gather.from_bins(grad, axes, lambda index, position: shares(index))
    else:
        gradient = pool_gather.from_bins(grad, axes, share)
    return _write(gradient, axes, channels_last)


def maximum(
    grad: ir.TensorBox, indices: ir.TensorBox, plane: Sequence[sympy.Expr], channels_last: bool
) -> ir.TensorBox:
    axes = pooled_axes(plane, grad.get_size()[-len(plane) :])
    if reason := pool_choice.max_backward(grad, axes):
        decide("C++ loop", reason)
        return pool_loops.backward("max_gradient", [grad, indices], axes, channels_last)
    _store_if_costly(grad, axes)
    load, load_index, wide = grad.make_loader(), indices.make_loader(), compute_dtype(grad.get_dtype())
    plane_strides = ir.FlexibleLayout.contiguous_strides([axis.size for axis in axes])

    def share(index: Index, position: Index) -> Any:
        hit = ops.eq(load_index(index), ops.index_expr(sympy_dot(position, plane_strides), torch.int64))
        return ops.where(hit, ops.to_dtype(load(index), wide, src_dtype=grad.get_dtype()), ops.constant(0, wide))

    if not _shrinks(axes):
        return _gather_from_many(grad, axes, share)
    gradient = pool_gather.from_bins(grad, axes, share)
    if not _is_sparse(axes):
        return _write(gradient, axes, channels_last)
    reason = "few elements get a gradient, and the rest are zeroed"
    if not target.uses_triton(grad.get_device_or_error()):
        decide("Inductor IR", reason)
        return _zero_and_overwrite(gradient, indices, axes, channels_last)
    decide("Triton tile kernel", reason)
    size, program = gradient.get_size(), SparseGradient(gradient, inlined(indices), axes, channels_last)
    return launch(program, size, memory_order(len(size), channels_last), [gradient.dtype])[0]


def _store_if_costly(grad: ir.TensorBox, axes: Sequence[Axis]) -> None:
    """The producer of ``grad`` is spelled out for each bin that may cover an element, in each of several planes."""
    if not target.uses_triton(grad.get_device_or_error()):
        return
    if _shrinks(axes):
        reads = PLANES_PER_PROGRAM * 2 ** sum(not axis.is_even for axis in axes)
        neighbours.store_if_costly(grad, range(len(grad.get_size())), reads)
    else:
        pool_tiled.store_if_costly(grad, [axis.transposed() for axis in axes])


def _zero_and_overwrite(
    gradient: ir.Pointwise, indices: ir.TensorBox, axes: Sequence[Axis], channels_last: bool
) -> ir.TensorBox:
    """Gathers at just the elements that an index names. Bins that name the same element store the same sum."""
    size, plane, load_index = gradient.get_size(), [axis.size for axis in axes], indices.make_loader()

    def element(index: Index) -> list[sympy.Expr]:
        last = ops.index_expr(sympy_product(plane) - 1, torch.int64)
        named = unvectorised(load_index(index))  # vector gathers take several times as long
        inside = ops.minimum(ops.maximum(named, ops.constant(0, torch.int64)), last)
        flat = ops.indirect_indexing(inside, sympy_product(plane), check=False, wrap_neg=False)
        return [*index[: -len(axes)], *unravel(sympy.sympify(flat), plane, range(len(plane)))]

    zeros = expression(gradient, size, lambda index: ops.constant(0, gradient.dtype), gradient.dtype)
    result = stored(zeros, memory_order(len(size), channels_last))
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


def _worth_a_table(axes: Sequence[Axis]) -> bool:
    stretches, elements = sympy_product(map(pool_gather.stretches, axes)), sympy_product([axis.size for axis in axes])
    return _WORTH_A_TABLE * target.hint(stretches) <= target.hint(elements)


def _gathers_vectors(grad: ir.TensorBox, axes: Sequence[Axis]) -> bool:
    """Whether a tile kernel would load whole vectors of channels, which costs less than to fill a table."""
    strides = neighbours.memory_strides(grad)
    is_aligned = strides[1] == 1 and neighbours.alignment(grad.get_size(), strides) >= 8
    return is_aligned and all(axis.is_static for axis in axes) and not _why_inline(grad, axes)


def _gather_from_many(grad: ir.TensorBox, axes: Sequence[Axis], share: pool_gather.Share) -> ir.TensorBox:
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


def _write(gradient: ir.Pointwise, axes: Sequence[Axis], channels_last: bool) -> ir.TensorBox:
    if reason := _why_inline(gradient, axes):
        decide("Inductor IR", reason)
        return tensor(gradient)
    decide("Triton tile kernel", "bins are worked out once for several planes")
    return _dense_kernel(gradient, axes, channels_last)


def _dense_kernel(gradient: ir.Pointwise, axes: Sequence[Axis], channels_last: bool) -> ir.TensorBox:
    order = memory_order(len(gradient.get_size()), channels_last)
    return launch(DenseGradient(gradient, axes, order), gradient.get_size(), order, [gradient.dtype])[0]


def _why_inline(like: ir.IRNode, axes: Sequence[Axis]) -> str | None:
    if not target.uses_triton(like.get_device_or_error()):
        return "the device's code generator is not Triton"
    if _overflows_int32(axes) or not all(axis.is_static for axis in axes):
        return None  # Inductor's own kernels would divide by symbolic sizes in 64 bits, for every element
    if neighbours.all_readers_fuse(V.graph.current_node):
        return "its consumers compute it in place of a load"
    return None


def _overflows_int32(axes: Sequence[Axis]) -> bool:
    """Inductor's own Triton kernels multiply by constants in int32 whenever the tensors are small enough."""
    return any(axis.is_static and not axis.fits_int32 for axis in axes)
