"""The facts about an attention, and about each of its kernels, that the routes and the lowerings ask for."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.arithmetic import unravel
from inductor_ext.codegen.common.attention import Result, Work, decoded
from inductor_ext.codegen.common.evaluation import Evaluation
from inductor_ext.codegen.common.formula import Dim
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.attention.plain import Plain, as_plain
from inductor_ext.lowerings.attention.search import Candidate, NotFusible
from inductor_ext.lowerings.attention.vendor import VendorCall, vendor_call
from inductor_ext.lowerings.attention.walk import region_of


class AttentionCase:
    """A softmax between two products in the joint graph. Unless there is an ``obstacle``, its ``region`` is known."""

    def __init__(self, candidate: Candidate) -> None:
        self.target = target_of(candidate.quotient.meta["val"])
        self.editor = Editor(candidate.product)
        self.obstacle: str | None = None
        try:
            self.region = region_of(candidate)
            for size in self.region.axes.sizes:
                self.editor.size(size)  # This fails now, and not in the middle of a rewrite, if no node gives the size.
            for node in self.region.sizes_read:
                self.editor.replace(node, cast(fx.Node, self.editor.size(node.meta["val"])))
        except NotFusible as reason:
            self.obstacle = str(reason)

    @property
    def is_training(self) -> bool:
        return len(self.region.exits) > 1

    @property
    def queries(self) -> int:
        return self.region.axes.typical(self.region.queries)

    @property
    def keys(self) -> int:
        return self.region.axes.typical(self.region.keys)

    @property
    def head_size(self) -> int:
        """The number of features of a query or of a value, whichever is larger."""
        matrices = filter(None, (self.region.scores.of_rows, self.region.forward.matrix))
        return max(self.region.axes.sizes[each.feature] for each in matrices)

    @functools.cached_property
    def plain(self) -> Plain | None:
        return as_plain(self.region)

    @functools.cached_property
    def vendor_call(self) -> VendorCall | None:
        return self.plain and vendor_call(self.region, self.plain, self.editor)


@dataclass(frozen=True)
class KernelCase:
    """The operands of one of our ops."""

    tensors: Sequence[ir.TensorBox]
    sizes: Sequence[sympy.Expr]
    work: Work
    device: torch.device

    @classmethod
    def of(
        cls, tensors: Sequence[ir.TensorBox], sizes: Sequence[sympy.Expr | int], text: str, device: torch.device
    ) -> "KernelCase":
        return cls(tensors, list(map(sympy.sympify, sizes)), decoded(text), device)

    def extent(self, dim: Dim) -> sympy.Expr:
        return sympy_product([self.sizes[axis] for axis in dim])

    def shape(self, result: Result) -> list[sympy.Expr]:
        return list(map(self.extent, result.dims))

    def inlined(self, x: ir.IRNode) -> ir.Pointwise:
        """Returns ``x`` as an expression on the kernel's device. A tensor with no dimensions may lie on the CPU."""
        return ir.Pointwise(
            device=self.device, dtype=x.get_dtype(), inner_fn=x.make_loader(), ranges=list(x.get_size())
        )

    def evaluation(self, dims: Sequence[Dim], index: Sequence[sympy.Expr]) -> Evaluation:
        """Returns what computes formulas at ``index``, in a node of Inductor IR whose loops run over ``dims``."""
        point: dict[int, sympy.Expr] = {}
        for dim, position in zip(dims, index, strict=True):
            point |= zip(dim, unravel(position, [self.sizes[axis] for axis in dim], range(len(dim))))
        return Evaluation(self.device, list(map(self.inlined, self.tensors)), self.sizes, point)
