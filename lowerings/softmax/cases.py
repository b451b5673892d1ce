"""The facts about a softmax or its gradient that its routes and its lowerings ask for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from inductor_ext._core.dtypes import FLOAT_DTYPES, compute_dtype
from inductor_ext._core.nodes import stems_from
from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.lowerings.common.graph_queries import final_readers, is_lookup, is_pointwise, is_reduction, is_view
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined
from inductor_ext.lowerings.common.producers import operations
from inductor_ext.lowerings.common.provenance import CAST, ancestors
from inductor_ext.lowerings.common.rounding import nearly_unmerged, rounded

aten = torch.ops.aten

_LONGEST_HELD_BY_STOCK = 1024  # Stock's kernel reads an aligned row of up to this length only once.


@dataclass(frozen=True)
class Operands:
    """The example input of a softmax and the type of its result, from which we tell whether ATen has to compute it."""

    x: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Neighbourhood:
    """A softmax or a gradient that is still decomposed, and what stock could fuse with it that our kernel cannot."""

    result: fx.Node
    operands: Sequence[fx.Node]
    dim: int
    shares_steps: bool  # Whether another op reads one of its intermediate values.
    is_gradient: bool

    @property
    def example(self) -> Tensor:
        return self.result.meta["val"]

    @property
    def target(self) -> Target:
        return target_of(self.example.device)

    @property
    def is_never_stored(self) -> bool:
        """Whether only reductions and lookups read the result. They compute its elements for themselves."""
        return all(is_reduction(each) or is_lookup(each) for each in final_readers(self.result))

    @property
    def is_reduced(self) -> bool:
        """Whether a reduction reads the result. For a gradient, only a reduction along its rows counts."""
        return any(map(self._reduces_rows if self.is_gradient else is_reduction, final_readers(self.result)))

    @property
    def meets_its_gradient(self) -> bool:
        """Whether the gradient of this log-softmax is in the same graph, as it is under ``torch.func.grad``."""
        casts = [user for user in self.result.users if user.target is CAST]
        users = [user for each in (self.result, *casts) for user in each.users]
        return not self.is_gradient and any(stems_from(user, aten._log_softmax_backward_data) for user in users)

    @property
    def follows_reduction(self) -> bool:
        """Whether an operand is computed from a reduction of rows like its own."""
        fused = ancestors(self.operands, through=lambda node: is_pointwise(node) or is_view(node))
        return any(self._reduces_rows(operand) for node in fused for operand in node.all_input_nodes)

    @property
    def stores_operand(self) -> bool:
        """Whether other ops read a computed operand too, and the rows are short and aligned.

        Stock then stores the operand and the result in one fast kernel, where we would have to read the operand back.
        """
        length = self.example.shape[self.dim]
        if not (isinstance(length, int) and length <= _LONGEST_HELD_BY_STOCK and length % 8 == 0):
            return False
        own = ancestors([self.result], through=lambda node: node not in self.operands)
        return any(is_pointwise(each) and not each.users.keys() <= own.keys() for each in self.operands)

    def _reduces_rows(self, node: fx.Node) -> bool:
        """Whether ``node`` reduces a tensor of our size to one number for each of our rows."""
        if not is_reduction(node):
            return False
        source, result = node.all_input_nodes[0].meta["val"], tree_leaves(node.meta["val"])[0]
        return all(
            statically_known_true(numel == self.example.numel())
            for numel in (source.numel(), result.numel() * self.example.shape[self.dim])
        )


@dataclass(frozen=True)
class PlainCase:
    """A plain softmax or a log-softmax."""

    x: ir.TensorBox
    dim: int
    dtype: torch.dtype  # This is the type of the result.
    is_log: bool


@dataclass(frozen=True)
class GradientCase:
    grad: ir.TensorBox
    output: ir.TensorBox
    dim: int
    dtype: torch.dtype
    is_log: bool


def scores_of(x: ir.TensorBox) -> ir.Pointwise:
    """Returns the input of a plain softmax as its kernel has to read it."""
    return SoftmaxCase(x, 0, compute_dtype(x.get_dtype())).scores(inlined(x), is_fused=bool(operations(x)))


@dataclass(frozen=True)
class SoftmaxCase:
    """A safe softmax."""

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
