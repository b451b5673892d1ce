"""A batch of matrix products as a node of Inductor's IR. A convolution is one whose left operand gathers its taps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.operations import register


@dataclass(frozen=True)
class Operand:
    # It loads a float32, given the number of the product, the row or the column of the result, and the term.
    load: Callable[[sympy.Expr, sympy.Expr, sympy.Expr], Any]
    # Whether the terms of one result lie closer together in memory than the same term of neighbouring results.
    has_adjacent_terms: bool


@dataclass(frozen=True)
class Product:
    batches: sympy.Expr
    rows: sympy.Expr
    columns: sympy.Expr
    terms: sympy.Expr
    left: Operand
    right: Operand
    # Whether the result's dimensions are rows, batches and columns, as the groups of a convolution need them to be.
    has_rows_first: bool = False

    def in_result_order(self, batch: Any, row: Any, column: Any) -> list[Any]:
        return [row, batch, column] if self.has_rows_first else [batch, row, column]

    @property
    def size(self) -> list[sympy.Expr]:
        return self.in_result_order(self.batches, self.rows, self.columns)

    def term(self, index: Sequence[sympy.Expr], inner: Sequence[sympy.Expr]) -> Any:
        batch, row, column = self.in_result_order(*index)  # To swap two dimensions again puts them back.
        return ops.mul(self.left.load(batch, row, inner[0]), self.right.load(batch, column, inner[0]))


class ProductBuffer(ir.ComputedBuffer):
    """The result of a product. To the scheduler it is a plain sum, so its pointwise consumers fuse with it."""

    def __init__(self, product: Product, device: torch.device) -> None:
        data = ir.Reduction(
            device=device,
            dtype=torch.float32,
            inner_fn=product.term,
            ranges=product.size,
            reduction_ranges=[product.terms],
            reduction_type="sum",
            src_dtype=torch.float32,
            reduction_hint=ir.ReductionHint.DEFAULT,
        )
        super().__init__(name=None, layout=ir.FixedLayout(device, torch.float32, product.size), data=data)
        self.product = product
        register(self)

    @staticmethod
    def _apply_loop_reordering(index_vars: Any, support_vars: Any, sizes: Any, addresses: Any, *rest: Any) -> Any:
        """Orders the loops by the store alone, which is the first address, so that they stay in the result's order."""
        return ir.ComputedBuffer._apply_loop_reordering(index_vars, support_vars, sizes, addresses[:1], *rest)


def product_in(nodes: Sequence[BaseSchedulerNode]) -> ProductBuffer | None:
    return next((each.node for each in nodes if isinstance(each.node, ProductBuffer)), None)
