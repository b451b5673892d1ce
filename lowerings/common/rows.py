"""Plans and launches the row kernel, for the softmax family and the loss family."""

import functools
from collections.abc import Sequence

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.utils import sympy_dot, sympy_product, sympy_subs
from torch._inductor.virtualized import V, ops

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import VECTOR_BYTES, multiprocessors_of
from inductor_ext.codegen.triton.rows.arithmetic import Arithmetic
from inductor_ext.codegen.triton.rows.kernels import PartResults, PartStates, WholeRows
from inductor_ext.codegen.triton.rows.plan import plan_rows
from inductor_ext.codegen.triton.rows.shape import RowShape
from inductor_ext.codegen.triton.rows.walk import Rows
from inductor_ext.codegen.triton.tile.buffer import Output, launch
from inductor_ext.codegen.triton.tile.loads import plain_index
from inductor_ext.lowerings.common.graph_queries import readers
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined
from inductor_ext.lowerings.common.layouts import (
    alignment,
    freeze_layout,
    largest_read,
    memory_strides,
    result_node,
    result_order,
    slowest_first,
)

aten = torch.ops.aten

MOST_READS = 18  # No plan spells out more reads of an operand in one pass than this.


def walk_rows(arithmetic: Arithmetic, dim: int, dtype: torch.dtype) -> list[ir.TensorBox]:
    """Runs ``arithmetic`` along ``dim``. Returns its results in ``dtype``, if it has any, and then its summary."""
    for source in arithmetic.sources:
        freeze_layout(source)
    rows, shape = _describe(arithmetic, dim, dtype)
    plan, states = plan_rows(shape), []
    if plan.parts > 1 and arithmetic.state:
        first = PartStates(rows, plan, arithmetic)
        states = launch(first, first.work, rows.order, [arithmetic.dtype] * len(arithmetic.state))
    kernel = WholeRows if plan.parts == 1 and arithmetic.state else PartResults
    program = kernel(rows, plan, arithmetic, *map(inlined, states))
    size = arithmetic.sources[0].get_size()
    of_rows = [sympy.S.One if each == dim else extent for each, extent in enumerate(size)]
    summary = [Output(of_rows, rows.order, arithmetic.dtype) for _ in arithmetic.summary]
    if arithmetic.has_results:
        return launch(program, size, result_order(rows.order), [dtype], summary, _gap(rows, size, dtype))
    return launch(program, of_rows, rows.order, [each.dtype for each in summary])


def _describe(arithmetic: Arithmetic, dim: int, dtype: torch.dtype) -> tuple[Rows, RowShape]:
    """Describes the rows by the largest buffer that the kernel reads, or as dense if all buffers are smaller."""
    operands = _together(arithmetic.sources)
    size, strides, (read, variables) = operands.get_size(), memory_strides(operands), largest_read(operands)
    is_gathered = read is None or any(stride == 0 and extent != 1 for stride, extent in zip(strides, size))
    if read and not is_gathered:
        address, stored = plain_index(read), V.graph.get_dtype(read.name)
    else:
        dense = ir.FlexibleLayout.contiguous_strides(size)
        address, stored, strides = sympy.sympify(sympy_dot(variables, dense)), dtype, list(map(hint, dense))

    def offset(index: Index) -> sympy.Expr:
        return sympy_subs(address, {name: each for name, each in zip(variables, index) if name.is_symbol})

    shape = RowShape(
        rows=max(hint(sympy_product([*size[:dim], *size[dim + 1 :]])), 1),
        length=max(hint(size[dim]), 1),
        is_static=sympy.sympify(size[dim]).is_number,
        run=max(strides[dim], 1),
        aligned=alignment(size, strides),
        itemsize=min(max(stored.itemsize, 2), dtype.itemsize),
        multiprocessors=multiprocessors_of(operands),
        operands=len(arithmetic.sources),
        reduces=bool(arithmetic.state),
        has_results=arithmetic.has_results,
        is_gathered=is_gathered,
    )
    return Rows(dim, slowest_first(strides), offset, is_half=stored in HALF_DTYPES), shape


def _gap(rows: Rows, size: Sequence[sympy.Expr], dtype: torch.dtype) -> int:
    """Returns how many elements to leave unused after each row of a result that only matrix products read.

    Stock pads long rows so that each is aligned, which the products' fastest kernels need. The operand's own padding
    comes first, because the result can overwrite only an operand with the same strides.
    """
    length, products = size[rows.dim], (aten.mm, aten.addmm, aten.constant_pad_nd)
    is_long = length.is_number and length > config.padding_stride_threshold and config.comprehensive_padding
    if not (is_long and rows.order[-1] == rows.dim and len(size) > 1):
        return 0
    if not all(packet_of(reader) in products for reader in readers(result_node())):
        return 0
    origin = [sympy.S.Zero] * len(size)
    pitch = rows.offset([sympy.Integer(int(dim == rows.order[-2])) for dim in range(len(size))]) - rows.offset(origin)
    own, line = sympy.sympify(pitch - length), config.padding_alignment_bytes // dtype.itemsize
    is_aligned = own.is_number and 0 <= own < line and (length + own) * dtype.itemsize % VECTOR_BYTES == 0
    return int(own if is_aligned else -length % line)


def _together(sources: Sequence[ir.Pointwise]) -> ir.Pointwise:
    """Returns an expression that reads all of ``sources``. Among equal buffers, that of the last source counts."""

    def total(index: Index) -> object:
        return functools.reduce(ops.add, [source.inner_fn(index) for source in reversed(sources)])

    return expression(sources[0], sources[0].get_size(), total, sources[0].dtype)
