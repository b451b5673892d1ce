"""The facts about an attention, and about each of its kernels, that the routes and the lowerings ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.attention import Result, Work, decoded
from inductor_ext.codegen.common.evaluation import Evaluation
from inductor_ext.codegen.common.formula import Dim
from inductor_ext.codegen.common.arithmetic import unravel


@dataclass(frozen=True)
class KernelCase:
    """The operands of one of our ops."""

    tensors: Sequence[ir.TensorBox]
    sizes: Sequence[sympy.Expr]
    work: Work
    device: torch.device

    @classmethod
    def of(cls, tensors: Sequence[ir.TensorBox], sizes: Sequence[sympy.Expr | int], text: str, device: torch.device) -> "KernelCase":
        return cls(tensors, list(map(sympy.sympify, sizes)), decoded(text), device)

    def extent(self, dim: Dim) -> sympy.Expr:
        return sympy_product([self.sizes[axis] for axis in dim])

    def shape(self, result: Result) -> list[sympy.Expr]:
        return list(map(self.extent, result.dims))

    def inlined(self, x: ir.IRNode) -> ir.Pointwise:
        """Returns ``x`` as an expression on the kernel's device. A tensor with no dimensions may lie on the CPU."""
        return ir.Pointwise(device=self.device, dtype=x.get_dtype(), inner_fn=x.make_loader(), ranges=list(x.get_size()))

    def evaluation(self, dims: Sequence[Dim], index: Sequence[sympy.Expr]) -> Evaluation:
        """Returns what computes formulas at ``index``, in a node of Inductor IR whose loops run over ``dims``."""
        point: dict[int, sympy.Expr] = {}
        for dim, position in zip(dims, index, strict=True):
            point |= zip(dim, unravel(position, [self.sizes[axis] for axis in dim], range(len(dim))))
        return Evaluation(self.device, list(map(self.inlined, self.tensors)), self.sizes, point)
