"""Lowers matrix products to Inductor IR."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.arithmetic import hint, unravel
from inductor_ext.codegen.vulkan.product import Operand, Product, ProductBuffer
from inductor_ext.lowerings.common.ir_builders import expression, inlined, realized, reduce, tensor, widened
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides
from inductor_ext.lowerings.common.producers import operation_count
from inductor_ext.lowerings.common.routes import decide

_FEWEST_IN_A_TILE = 8  # With fewer rows, columns or terms, most of a tile would be empty.


def in_memory(x: ir.TensorBox) -> ir.Pointwise:
    """Stores an operand unless it is a view or a copy, because every tile would compute it again."""
    if operation_count(x):
        x.realize()
    freeze_layout(x)
    return inlined(x)


def sums(like: ir.IRNode, product: Product, size: Sequence[sympy.Expr], what: str) -> ir.TensorBox:
    """Returns the result of ``product`` in float32, in the shape ``size``, and records how it is computed."""
    if min(map(hint, (product.rows, product.columns, product.terms))) < _FEWEST_IN_A_TILE:
        decide(Choice.INDUCTOR_IR, f"{what} is too narrow for tiles, and becomes a plain sum")
        return stock.view(reduce(like, "sum", torch.float32, product.size, [product.terms], product.term), size)
    decide(Choice.VULKAN, f"{what} runs in tiles, with its pointwise consumers fused")
    return stock.view(ir.TensorBox.create(ProductBuffer(product, like.get_device_or_error())), size)


def finished(total: ir.TensorBox, added: ir.TensorBox | None, dtype: torch.dtype) -> ir.TensorBox:
    """Adds a bias and rounds. The result is stored, so that the product's shader does both, and not each consumer."""
    if added is not None:
        total = stock.add(total, stock.to_dtype(added, torch.float32))
    load = total.make_loader()

    def rounded(index: Sequence[sympy.Expr]) -> Any:
        return ops.to_dtype(load(index), dtype, src_dtype=torch.float32)

    is_final = added is None and dtype == torch.float32
    return total if is_final else realized(tensor(expression(total, total.get_size(), rounded, dtype)))


def multiplied(left: ir.TensorBox, right: ir.TensorBox, what: str) -> ir.TensorBox:
    """Multiplies the last two dimensions. Where ``right`` has fewer heads, neighbouring heads of ``left`` share one."""
    (*batches, rows, terms), (*of_right, _, columns) = left.get_size(), right.get_size()
    a, b = in_memory(left), in_memory(right)

    def load_left(batch: sympy.Expr, row: sympy.Expr, term: sympy.Expr) -> Any:
        return widened(a, [*unravel(batch, batches, range(len(batches))), row, term])

    def load_right(batch: sympy.Expr, column: sympy.Expr, term: sympy.Expr) -> Any:
        shared = FloorDiv(batch, V.graph.sizevars.simplify(FloorDiv(sympy_product(batches), sympy_product(of_right))))
        return widened(b, [*unravel(shared, of_right, range(len(of_right))), term, column])

    (*_, left_row, left_term), (*_, right_term, right_column) = memory_strides(left), memory_strides(right)
    operands = Operand(load_left, left_term < left_row), Operand(load_right, right_term < right_column)
    return sums(left, Product(sympy_product(batches), rows, columns, terms, *operands), [*batches, rows, columns], what)


def lower(left: ir.TensorBox, right: ir.TensorBox, added: ir.TensorBox | None, beta: float, alpha: float) -> Any:
    """Returns ``alpha * left @ right + beta * added``. A zero ``beta`` hides even a NaN in ``added``, as in eager."""
    total = multiplied(left, right, "the product")
    if added is not None and beta != 1:
        added = stock.mul(stock.to_dtype(added, torch.float32), beta) if beta else None
    return finished(total if alpha == 1 else stock.mul(total, alpha), added, left.get_dtype())
