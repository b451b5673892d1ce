"""The gradients of adaptive pools as Inductor IR, for any code generator.

Each element sums over the bins that cover it, in a fixed order and with no atomics, so every run gives the same result.
"""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.arithmetic import unravel
from inductor_ext.codegen.common.operations import register
from inductor_ext.lowerings.common.cpp_workarounds import unvectorised
from inductor_ext.lowerings.common.ir_builders import Index, expression, reduce, stored, tensor
from inductor_ext.lowerings.pool import gather
from inductor_ext.lowerings.pool.cases import Gradient
from inductor_ext.lowerings.pool.windows import Windows


def gathered(case: Gradient) -> ir.TensorBox:
    return tensor(gather.gradient(case, lambda table: stored(table, case.order)))


def as_a_pool(case: Gradient) -> ir.TensorBox:
    """Computes the gradient of a pool that enlarges, as a sum pool of the shares of its bins."""
    grad, share, windows = case.x, gather.share_of(case), Windows(case.x, case.transposed.axes)

    def term(index: Index, inner: Index) -> Any:
        return windows.read(lambda source: share(source, index[-len(case.axes) :]), index, inner, 0.0)

    total = reduce(grad, "sum", compute_dtype(grad.get_dtype()), windows.result_size, windows.extent, term)
    return stock.to_dtype(total, grad.get_dtype())


def zeroed_and_overwritten(case: Gradient) -> ir.TensorBox:
    """Gathers only at the elements that an index names. Bins that name the same element all store the same sum."""
    assert case.indices is not None
    axes, indices, gradient = case.axes, case.indices, gather.from_bins(case.x, case.axes, gather.share_of(case))
    size, plane, load_index = gradient.get_size(), [axis.size for axis in axes], indices.make_loader()

    def element(index: Index) -> list[sympy.Expr]:
        last = ops.index_expr(sympy_product(plane) - 1, torch.int64)
        named = unvectorised(load_index(index))  # Gathers in vectors take several times as long.
        inside = ops.minimum(ops.maximum(named, ops.constant(0, torch.int64)), last)
        flat = ops.indirect_indexing(inside, sympy_product(plane), check=False, wrap_neg=False)
        return [*index[: -len(axes)], *unravel(sympy.sympify(flat), plane, range(len(plane)))]

    zeros = expression(gradient, size, lambda index: ops.constant(0, gradient.dtype), gradient.dtype)
    result = stored(zeros, case.order)
    scatter = ir.Scatter(
        device=gradient.device,
        dtype=gradient.dtype,
        inner_fn=lambda index: gradient.inner_fn(element(index)),
        ranges=indices.get_size(),
        output_indexer=element,
    )
    register(ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(result), data=scatter))
    return result
