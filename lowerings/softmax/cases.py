"""The facts about a softmax that its routes and its lowerings ask for."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.lowerings.common.ir_builders import Index, expression
from inductor_ext.lowerings.common.rounding import nearly_unmerged, rounded


@dataclass(frozen=True)
class Operands:
    """The example input of a softmax and the type of its result, from which we tell whether ATen has to compute it."""

    x: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class SoftmaxCase:
    x: ir.TensorBox
    dim: int
    dtype: torch.dtype  # Eager casts the input to this type before it computes.

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if torch.float64 in (self.x.get_dtype(), self.dtype) else torch.float32

    @property
    def cast_may_overflow(self) -> bool:
        """Whether the cast to ``dtype`` can turn a finite score into an infinite one."""
        given = self.x.get_dtype()
        is_exact = given in FLOAT_DTYPES and torch.promote_types(given, self.dtype) == self.dtype
        return not is_exact and self.dtype != self.compute_dtype

    def scores(self, source: ir.Pointwise, is_fused: bool) -> ir.Pointwise:
        """Returns ``source``, which holds the input, as eager's softmax sees it and in the type to compute in.

        Eager looks for dead rows before its cast, so a row that only the cast makes all -inf gives NaN. Such elements
        become the lowest value of the wider type here, which no value of ``dtype`` comes near. ``is_fused`` says that
        the same kernel may compute the input. Its last product must then not merge with the subtraction of the maximum.
        """
        given, wide, may_overflow = source.get_dtype(), self.compute_dtype, self.cast_may_overflow
        may_merge, load = is_fused and self.target.fuses_multiply_add, source.make_loader()

        def score(index: Index) -> Any:
            value = ops.to_dtype(load(index), wide, src_dtype=given)
            if not may_overflow:
                return nearly_unmerged(value, wide) if may_merge else value
            cast, minus_inf = rounded(source, value, wide, self.dtype, wide), ops.constant(-math.inf, wide)
            overflowed = ops.logical_and(ops.eq(cast, minus_inf), ops.ne(value, minus_inf))
            return ops.where(overflowed, ops.constant(torch.finfo(wide).min, wide), cast)

        return expression(source, source.get_size(), score, wide)
