"""The operands of a loss and of its gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.lowerings.common.ir_builders import Index, expression


@dataclass(frozen=True)
class LossCase:
    logits: ir.TensorBox
    dim: int
    factors: Sequence[ir.TensorBox]
    is_summed: bool

    @property
    def target(self) -> Target:
        return target_of(self.logits)

    def weights(self) -> ir.Pointwise:
        """Returns the product of the factors, in the shape of the logits and in the type to compute in."""
        size, wide = self.logits.get_size(), compute_dtype(self.logits.get_dtype())
        loaders = [stock.expand(stock.to_dtype(each, wide), size).make_loader() for each in self.factors]

        def weight(index: Index) -> Any:
            return functools.reduce(ops.mul, [load(index) for load in loaders] or [ops.constant(1, wide)])

        return expression(self.logits, size, weight, wide)


@dataclass(frozen=True)
class GradientCase:
    gradient: ir.TensorBox
    dim: int

    @property
    def target(self) -> Target:
        return target_of(self.gradient)
