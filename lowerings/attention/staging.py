"""Brings the operands of an attention kernel into the form in which the kernel reads them fastest."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext._core.nodes import storage_of
from inductor_ext.codegen.common.arithmetic import ceil_div, ceil_pow2, hint
from inductor_ext.codegen.common.attention import Kind, Matrix, Precision, Work
from inductor_ext.codegen.common.formula import Term, terms_in
from inductor_ext.codegen.triton.attention.plan import LARGEST_BLOCK, SMALLEST_BLOCK, AttentionPlan
from inductor_ext.codegen.triton.attention.tiles import Inputs
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.common.ir_builders import Index, expression, stored
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides, slowest_first
from inductor_ext.lowerings.common.producers import operation_count
from inductor_ext.lowerings.common.rounding import rounded

_FEWEST_READS = 4  # A copy of an operand pays if the kernel reads each of its elements this many times.
_MOST_INLINED_OPERATIONS = 24
_ALIGNED_ELEMENTS = 16  # Triton uses wide loads if it knows each row to start at a multiple of this.

# The kernels of one graph share their copies. Its keys are the nodes that were copied.
_copies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class MatrixUse(NamedTuple):
    matrix: Matrix
    precision: Precision
    is_walked: bool  # Whether the kernel loads it in each step, and not once.


def matrix_uses(work: Work) -> list[MatrixUse]:
    uses = [(each.matrix, each.precision, True) for each in work.weighted]
    for product in work.products:
        uses.append((product.of_rows, product.precision, work.kind in (Kind.OVER_QUERIES, Kind.SUM)))
        uses.append((product.of_keys, product.precision, work.kind is not Kind.OVER_QUERIES))
    distinct = {(matrix, precision.dtype, precision.pieces_of(matrix.dtype)): MatrixUse(matrix, precision, is_walked) for matrix, precision, is_walked in uses if matrix and precision}
    return list(distinct.values())


def stage(case: KernelCase, plan: AttentionPlan) -> Inputs:
    work, uses = case.work, matrix_uses(case.work)
    loads = list(dict.fromkeys(part for term in terms_in(work) for part in term.parts if part.op == "load"))
    read_once = {use.matrix.element for use in uses if not use.is_walked} - {use.matrix.element for use in uses if use.is_walked}
    for number, x in enumerate(case.tensors):
        is_read_once = all(each in read_once for each in loads if each.args[0] == number)
        is_free = not x.get_read_names() and all(use.matrix.element.args[0] != number for use in uses)
        if isinstance(storage_of(x), ir.Loops) and not ((is_read_once or is_free) and operation_count(x) <= _MOST_INLINED_OPERATIONS):
            x.realize()
        freeze_layout(x)
    tensors, padded = list(map(case.inlined, case.tensors)), set()
    for each in loads:
        number = each.args[0]
        if sum(other.args[0] == number for other in loads) == 1 and _is_misaligned_bias(case, each):
            tensors[number] = _shared(number, ("aligned", each.args.index(work.keys)), lambda each=each: _aligned(case, each))
            padded.add(number)
    held = work.keys if work.kind is Kind.OVER_QUERIES else (*work.groups, *work.queries)
    pieces = {
        use.matrix.element.args[0]: _shared(use.matrix.element.args[0], ("pieces", count), lambda use=use, count=count: _pieces(case, use.matrix, count))
        for use in sorted(uses, key=lambda use: use.precision.pieces)
        if use.is_walked and (count := use.precision.pieces_of(use.matrix.dtype)) > 1 and hint(case.extent(held)) >= _FEWEST_READS * plan.held
    }
    return Inputs(case.device, tensors, [*case.sizes, sympy.Integer(plan.parts)], pieces, frozenset(padded))


def _shared(number: int, form: Any, make: Callable[[], Any]) -> Any:
    copies = _copies.setdefault(V.graph.current_node.args[0][number], {})
    if form not in copies:
        copies[form] = make()
    return copies[form]


def _is_misaligned_bias(case: KernelCase, load: Term) -> bool:
    """Whether many programs read a bias or a mask whose rows lie so that each element needs a load of its own."""
    work, (number, *dims) = case.work, load.args
    if len(work.keys) != 1 or work.keys not in dims or load.operands or load.axes.isdisjoint(work.queries):
        return False
    x, dim = case.tensors[number], dims.index(work.keys)
    reads = hint(case.extent(tuple(axis for axis in work.rows if axis not in load.axes)))
    if reads < _FEWEST_READS or not load.axes <= {*work.rows, *work.keys} or not x.get_read_names():
        return False
    length, strides = case.extent(work.keys), memory_strides(x)
    is_aligned = length.is_number and all(each % _ALIGNED_ELEMENTS == 0 for each in (length, *strides[:dim], *strides[dim + 1 :]))
    return strides[dim] != 1 or not is_aligned


def _aligned(case: KernelCase, load: Term) -> ir.Pointwise:
    """Returns a copy in which the keys are adjacent, and each row goes on to the end of its last block."""
    x, dim = case.tensors[load.args[0]], load.args.index(case.work.keys) - 1
    size, loader = list(x.get_size()), x.make_loader()
    length = size[dim]
    block = min(max(ceil_pow2(int(length)), SMALLEST_BLOCK), LARGEST_BLOCK) if length.is_number else LARGEST_BLOCK
    size[dim] = ceil_div(length, block) * block

    def element(index: Index) -> Any:
        return loader([*index[:dim], sympy.Min(index[dim], length - 1), *index[dim + 1 :]])

    return case.inlined(stored(expression(x, size, element, x.get_dtype()), sorted(range(len(size)), key=lambda each: each == dim)))


def _pieces(case: KernelCase, matrix: Matrix, count: int) -> list[ir.Pointwise]:
    """Returns bfloat16 tensors that add up to a matrix, so that its tiles go from memory straight to the matrix units."""
    x = case.tensors[matrix.element.args[0]]
    loader, order = x.make_loader(), slowest_first(memory_strides(x))

    def piece(number: int) -> ir.Pointwise:
        def element(index: Index) -> Any:
            rest = ops.to_dtype(loader(index), torch.float32, src_dtype=x.get_dtype())
            for _ in range(number):
                rest = ops.sub(rest, rounded(x, rest, torch.float32, torch.bfloat16, torch.float32))
            return ops.to_dtype(rest, torch.bfloat16, src_dtype=torch.float32)

        return case.inlined(stored(expression(x, x.get_size(), element, torch.bfloat16), order))

    return list(map(piece, range(count)))
