"""Gives values in fused code the rounding that eager gives them when it stores each op's result.

Fused code keeps half-precision values in float32, and a compiler may merge a product into the sum that follows it.
Both are more accurate than eager, but they change which values are equal, and which overflow.
"""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined
from inductor_ext.lowerings.common.producers import is_computed

_HEADROOM = 2.0**20  # Large values are first divided by this, so that no step of the rounding overflows.


def rounded(like: ir.IRNode, value: Any, source: torch.dtype, through: torch.dtype, result: torch.dtype) -> Any:
    """Returns ``value`` after a real cast to ``through``. Fused code would skip a plain cast to half precision."""
    if through.itemsize == 2 and target_of(like).cancels_half_casts:
        single = ops.to_dtype(value, torch.float32, src_dtype=source)
        return ops.to_dtype(_rounded_by_arithmetic(single, through), result, src_dtype=torch.float32)
    narrow = ops.to_dtype(value, through, src_dtype=source, use_compute_types=False)
    return ops.to_dtype(narrow, result, src_dtype=through)


def _rounded_by_arithmetic(x: Any, dtype: torch.dtype) -> Any:
    """Rounds a float32 to the nearest value of ``dtype``, with ties to even, by Veltkamp's splitting.

    The C++ generator cancels a cast against the cast back, and does not vectorise a loop with a bit cast between them.
    This function can go once that generator keeps a cast that asks for it with ``use_compute_types=False``.
    """

    def constant(value: float) -> Any:
        return ops.constant(value, torch.float32)

    limits, magnitude = torch.finfo(dtype), ops.abs(x)
    spare = limits.eps / torch.finfo(torch.float32).eps  # This is 2 to the power of the number of dropped bits.
    is_large = ops.gt(magnitude, constant(1))
    scaled = ops.where(is_large, ops.mul(magnitude, constant(1 / _HEADROOM)), magnitude)
    lifted = ops.add(ops.mul(scaled, constant(spare)), scaled)
    normal = ops.add(ops.sub(scaled, lifted), lifted)
    # Subnormal values are evenly spaced, like the float32 values just above this one.
    floor = constant(limits.tiny * spare)
    high = ops.where(ops.lt(magnitude, constant(limits.tiny)), ops.sub(ops.add(magnitude, floor), floor), normal)
    high = ops.where(is_large, ops.mul(high, constant(_HEADROOM)), high)
    overflows = ops.logical_or(ops.gt(high, constant(limits.max)), ops.eq(magnitude, constant(float("inf"))))
    return ops.copysign(ops.where(overflows, constant(float("inf")), high), x)


def with_rounding(x: ir.IRNode) -> ir.Pointwise:
    """Returns ``x`` with each element rounded to the type of ``x``."""
    dtype, load = x.get_dtype(), x.make_loader()
    if dtype == compute_dtype(dtype):
        return inlined(x)
    return expression(x, x.get_size(), lambda index: rounded(x, load(index), torch.float32, dtype, dtype), dtype)


def as_stored(x: ir.TensorBox) -> ir.Pointwise:
    """Returns ``x`` rounded as eager would have stored it, so that the same elements tie or overflow."""
    return with_rounding(x) if is_computed(x) else inlined(x)


def nearly_unmerged(value: Any, dtype: torch.dtype) -> Any:
    """Adds the smallest normal number to ``value``, so that a later sum cannot merge with a product in ``value``.

    A GPU computes ``a * b - c`` with one rounding, and the result is not zero when ``c`` is the rounded product. This
    addition takes the place of that subtraction in the multiply-add, and so costs no instruction. Adding zero would not
    do, since LLVM drops it from a value that cannot be negative. This function and ``unmerged`` can go once every
    supported torch has an op for a product that must be rounded.
    """
    return ops.add(value, ops.constant(torch.finfo(dtype).tiny, dtype))


def unmerged(x: ir.IRNode) -> ir.Pointwise:
    """Keeps a product in ``x`` from merging with a later sum, and changes no element.

    Each element passes through a test that is always false, which LLVM cannot prove.
    """
    dtype, load = x.get_dtype(), x.make_loader()

    def element(index: Index) -> Any:
        value = load(index)
        lower = ops.sub(value, ops.constant(1, dtype))
        return ops.where(ops.lt(value, lower), lower, value)

    return expression(x, x.get_size(), element, dtype)
