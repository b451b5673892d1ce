"""Finds a maximum together with its position, as Inductor IR."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.lowerings.common.ir_builders import Index, expression, realized, reduce, tensor


def winner(
    like: ir.IRNode,
    size: Sequence[sympy.Expr],
    over: Sequence[sympy.Expr],
    candidate: Callable[[Index, Index], Any],
    position: Callable[[Index, Index], Any],
    dtype: torch.dtype,
) -> tuple[ir.TensorBox, ir.TensorBox]:
    """Returns the largest candidate, and the position that eager picks: the last NaN's, or else the first largest.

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
