"""Launches the tile kernels that compute the gradients of adaptive pools."""

import functools

from torch._inductor import ir

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.triton.pool.gradient_kernels import PLANES_PER_PROGRAM, DenseGradient, SparseGradient
from inductor_ext.codegen.triton.pool.kernels import ShareSum
from inductor_ext.codegen.triton.tile.buffer import launch
from inductor_ext.lowerings.common.ir_builders import expression, inlined, tensor
from inductor_ext.lowerings.common.producers import store_if_costly
from inductor_ext.lowerings.pool import gather, triton
from inductor_ext.lowerings.pool.cases import Gradient


def store_costly_gradient(case: Gradient) -> None:
    """Stores the incoming gradient if its producer would make the kernel slow to build."""
    if case.guard_enlarges():
        triton.store_costly_producer(case.x, case.transposed.axes)
    else:  # A kernel spells out the producer for each bin that may cover an element, in each of several planes.
        reads = PLANES_PER_PROGRAM * 2 ** sum(not axis.is_even for axis in case.axes)
        store_if_costly(case.x, range(len(case.x.get_size())), reads)


def as_a_pool(case: Gradient) -> ir.TensorBox:
    """Computes the gradient of a pool that enlarges, as a sum pool of the shares of its bins."""
    grad, rank, share = case.x, len(case.axes), gather.share_of(case)
    size = [*grad.get_size(), *(axis.size for axis in case.axes)]
    shares = expression(grad, size, lambda index: share(index[:-rank], index[-rank:]), compute_dtype(grad.get_dtype()))
    return triton.pool([ShareSum], grad, shares, case.transposed.axes)[0][0]


def sparse(case: Gradient) -> ir.TensorBox:
    assert case.indices is not None
    gradient = gather.from_bins(case.x, case.axes, gather.share_of(case))
    program = SparseGradient(gradient, inlined(case.indices), case.axes, case.writes_channels_last)
    return launch(program, gradient.get_size(), case.order, [gradient.dtype])[0]


def dense(case: Gradient) -> ir.TensorBox:
    return _written(case, gather.gradient(case, functools.partial(_written, case)))


def inlined_in_consumers(case: Gradient) -> ir.TensorBox:
    """Returns the gradient as an expression. Only its table, if it has one, is written by a tile kernel."""
    return tensor(gather.gradient(case, functools.partial(_written, case)))


def _written(case: Gradient, values: ir.Pointwise) -> ir.TensorBox:
    return launch(DenseGradient(values, case.axes, case.order), values.get_size(), case.order, [values.dtype])[0]
