"""Turns a formula into Inductor's scalar operations, inside a tile kernel or inside a node of Inductor IR."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.arithmetic import ravel
from inductor_ext.codegen.common.formula import Dim, Term


@dataclass
class Evaluation:
    """Computes terms at one point, and each term only once."""

    device: torch.device
    tensors: Sequence[ir.Pointwise]
    sizes: Sequence[sympy.Expr]  # It holds the size of each axis.
    point: Mapping[int, sympy.Expr]  # It holds the coordinate along each axis.
    known: dict[Term, Any] = field(default_factory=dict)
    read: Callable[[ir.Pointwise, list[sympy.Expr]], Any] = lambda tensor, index: tensor.make_loader()(index)
    # These functions take the place of stock's lowerings for the ops of their names.
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    checked_indices: Collection[int] = ()  # The tensors with these numbers hold only valid indices, none negative.

    def __call__(self, term: Term) -> Any:
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def position(self, dim: Dim) -> sympy.Expr:
        return ravel([self.point[axis] for axis in dim], [self.sizes[axis] for axis in dim])

    def _compute(self, term: Term) -> Any:
        first, *rest = term.args
        if term.op in self.overrides:
            return self.overrides[term.op](*map(self, term.operands))
        if term.op == "constant":
            return ops.constant(first, term.dtype)
        if term.op == "position":
            return ops.index_expr(self.position(first), term.dtype)
        if term.op == "load":
            tensor = self.tensors[first]
            return self.read(tensor, [self._index(*each) for each in zip(rest, tensor.get_size(), strict=True)])
        if term.op == "cast":
            return ops.to_dtype(self(first), term.dtype, src_dtype=first.dtype)
        if term.op == "rounded":
            narrow = ops.to_dtype(self(first), rest[0], src_dtype=first.dtype, use_compute_types=False)
            return ops.to_dtype(narrow, term.dtype, src_dtype=rest[0])
        lowering = lowerings[getattr(torch.ops.aten, term.op.removeprefix("half_"))]
        return lowering(*map(self._as_tensor, term.args), **dict(term.options)).make_loader()([])

    def _index(self, dim: Dim | Term, size: sympy.Expr) -> sympy.Expr:
        if not isinstance(dim, Term):
            return self.position(dim)
        is_unchecked = not (dim.op == "load" and dim.args[0] in self.checked_indices)
        return ops.indirect_indexing(self(dim), size, check=is_unchecked, wrap_neg=is_unchecked)

    def _as_tensor(self, argument: Any) -> Any:
        """Wraps a term in a tensor with no dimensions, which is what stock's lowerings take."""
        if not isinstance(argument, Term):
            return argument
        if argument.op == "constant":  # Stock looks for constants, and turns a division by one into a product.
            return ir.TensorBox.create(ir.Constant(value=argument.number, dtype=argument.dtype, device=self.device))
        value = self(argument)
        return ir.Pointwise.create(device=self.device, dtype=argument.dtype, inner_fn=lambda index: value, ranges=[])
