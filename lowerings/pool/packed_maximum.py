"""Max pooling with indices as one plain maximum of integer keys, which hold an element's rank above its position.

Unlike an argmax, a plain maximum is vectorised, and can be reduced one axis at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_dot, sympy_product
from torch._inductor.virtualized import V, ops

from inductor_ext.codegen.common.windows import Axis
from inductor_ext.lowerings.common.ir_builders import Index, expression, tensor
from inductor_ext.lowerings.pool.reductions import reduce_windows

# As a float32, a value of each type ends in this many zero bits.
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}
_NAN_RANK = 0x7FC00000
_MAGNITUDE = 0x7FFFFFFF


def maximum_with_indices(x: ir.Pointwise, axes: Sequence[Axis]) -> tuple[ir.TensorBox, ir.TensorBox] | None:
    """Returns None if the keys would not fit or would not pay. The values of ``x`` must be rounded to its type."""
    plane, sizes = [axis.size for axis in axes], V.graph.sizevars
    if x.dtype not in _SPARE_BITS or not sizes.evaluate_expr(sympy_product(plane) <= 2**32, fallback_value=False):
        return None
    is_narrow = sizes.statically_known_leq(sympy_product(plane), 2 ** _SPARE_BITS[x.dtype])
    if not is_narrow and all(axis.bins == 1 for axis in axes):
        return None  # Two passes over whole planes are faster than one pass with 64-bit keys.
    dtype, shift = (torch.int32, 0) if is_narrow else (torch.int64, 32)
    low_bits = 2 ** (shift or _SPARE_BITS[x.dtype]) - 1

    def tie_break(is_nan: Any, position: Any) -> Any:
        """Encodes a position so that the last NaN wins, and the first of equal numbers. It also decodes one."""
        return ops.where(is_nan, position, ops.sub(ops.constant(low_bits, dtype), position))

    def key(index: Index) -> Any:
        value = ops.to_dtype(x.inner_fn(index), torch.float32, src_dtype=x.dtype)
        bits, is_nan = ops.to_dtype_bitcast(value, torch.int32, torch.float32), ops.ne(value, value)
        magnitude = ops.bitwise_and(bits, _int32(_MAGNITUDE))
        rank = ops.where(is_nan, _int32(_NAN_RANK), ops.where(ops.lt(bits, _int32(0)), ops.neg(magnitude), magnitude))
        position = ops.index_expr(sympy_dot(index[-len(axes) :], ir.FlexibleLayout.contiguous_strides(plane)), dtype)
        high = ops.bitwise_left_shift(ops.to_dtype(rank, dtype), ops.constant(shift, dtype)) if shift else rank
        return ops.bitwise_or(high, tie_break(is_nan, ops.to_dtype(position, dtype)))

    keys = reduce_windows(expression(x, x.get_size(), key, dtype), axes, "max", torch.iinfo(dtype).min)
    keys.realize()
    load = keys.make_loader()

    def rank(index: Index) -> Any:
        high = ops.bitwise_and(load(index), ops.constant(~low_bits, dtype))
        return ops.to_dtype(ops.bitwise_right_shift(high, ops.constant(shift, dtype)), torch.int32) if shift else high

    def value(index: Index) -> Any:
        magnitude = ops.to_dtype_bitcast(ops.abs(rank(index)), torch.float32, torch.int32)
        signed = ops.where(ops.lt(rank(index), _int32(0)), ops.neg(magnitude), magnitude)
        return ops.to_dtype(signed, x.dtype, src_dtype=torch.float32)

    def position(index: Index) -> Any:
        low = ops.bitwise_and(load(index), ops.constant(low_bits, dtype))
        return ops.to_dtype(tie_break(ops.eq(rank(index), _int32(_NAN_RANK)), low), torch.int64)

    size = keys.get_size()
    return tensor(expression(x, size, value, x.dtype)), tensor(expression(x, size, position, torch.int64))


def _int32(value: int) -> Any:
    return ops.constant(value, torch.int32)
