"""Brings the operands of an attention kernel into the form in which the kernel reads them fastest."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext._core.nodes import storage_of
from inductor_ext.codegen.common.arithmetic import ceil_div, ceil_pow2, hint
from inductor_ext.codegen.common.attention import Kind, Matrix, Precision, Work
from inductor_ext.codegen.common.formula import Term, loads_in
from inductor_ext.codegen.triton.attention.plan import LARGEST_BLOCK, SMALLEST_BLOCK, AttentionPlan
from inductor_ext.codegen.triton.attention.tiles import Inputs
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.common.ir_builders import Index, expression, stored
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides, slowest_first
from inductor_ext.lowerings.common.producers import operation_count
from inductor_ext.lowerings.common.rounding import rounded

_FEWEST_READS = 4  # A copy of an operand pays if the kernel reads each of its elements this many times.
_SHARING_LANES = 32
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
    known = [MatrixUse(matrix, precision, is_walked) for matrix, precision, is_walked in uses if matrix and precision]
    return list(
        {(use.matrix, use.precision.dtype, use.precision.pieces_of(use.matrix.dtype)): use for use in known}.values()
    )


def is_cut_beforehand(case: KernelCase, use: MatrixUse) -> bool:
    """Whether a kernel of its own cuts a matrix into pieces. That pays if many programs walk along the matrix."""
    work = case.work
    readers = work.keys if work.kind is Kind.OVER_QUERIES else (*work.groups, *work.queries)
    is_read_often = hint(case.extent(readers)) >= _FEWEST_READS * LARGEST_BLOCK
    return use.is_walked and use.precision.pieces_of(use.matrix.dtype) > 1 and is_read_often


def stage(case: KernelCase, plan: AttentionPlan) -> Inputs:
    work, uses = case.work, matrix_uses(case.work)
    loads = loads_in(work)
    for number, x in enumerate(case.tensors):
        if not _is_worth_inlining(x, [each for each in loads if each.args[0] == number], uses):
            x.realize()
        freeze_layout(x)
    tensors, padded, pieces = list(map(case.inlined, case.tensors)), {}, {}
    _, walked = work.held_and_walked
    for each in loads:
        number = each.args[0]
        is_only_use = sum(other.args[0] == number for other in loads) == 1
        is_side = all(each != use.matrix.element for use in uses) and not (work.output and each == work.output.element)
        if is_only_use and is_side and _loads_slowly(case, each):
            tensors[number], padded[number] = _shared(_aligned, case, number, each.args.index(walked) - 1), walked
    for use in sorted(uses, key=lambda use: use.precision.pieces):
        if is_cut_beforehand(case, use):
            number = use.matrix.element.args[0]
            pieces[number] = _shared(_pieces, case, number, use.precision.pieces_of(use.matrix.dtype))
    return Inputs(case.device, tensors, [*case.sizes, sympy.Integer(plan.parts)], pieces, padded)


def _is_worth_inlining(x: ir.TensorBox, loads: Sequence[Term], uses: Sequence[MatrixUse]) -> bool:
    """Whether the kernel should compute ``x`` itself. It does if it reads ``x`` once, or if that takes no memory."""
    if not isinstance(storage_of(x), ir.Loops):
        return True
    own = [use for use in uses if use.matrix.element in loads]
    is_read_once = len(own) == len(loads) and not any(use.is_walked for use in own)
    return (is_read_once or not (own or x.get_read_names())) and operation_count(x) <= _MOST_INLINED_OPERATIONS


def _shared(copy: Callable[..., Any], case: KernelCase, number: int, *form: Any) -> Any:
    """Calls ``copy`` for the tensor ``number``, unless another kernel of the graph has had the same copy made."""
    copies = _copies.setdefault(V.graph.current_node.args[0][number], {})  # type: ignore[index]
    if (copy, form) not in copies:
        copies[copy, form] = copy(case, case.tensors[number], *form)
    return copies[copy, form]


def _loads_slowly(case: KernelCase, load: Term) -> bool:
    """Whether many programs read a side, such as a bias, in a form that Triton cannot fetch ahead with wide loads."""
    work, (number, *dims) = case.work, load.args
    x, (held, walked) = case.tensors[number], work.held_and_walked
    if len(walked) != 1 or walked not in dims or load.operands or not x.get_read_names() or work.kind is Kind.SPANS:
        return False
    reads = hint(case.extent(tuple(axis for axis in work.rows + work.keys if axis not in load.axes)))
    length, strides = case.extent(walked), memory_strides(x)
    if load.axes.isdisjoint(held):
        reads //= _SHARING_LANES  # All lanes of a program share one load of a vector.
    elif reads > 1 and all(stride != 1 for stride, own in zip(strides, dims) if set(own) & {*held, *walked}):
        return True  # A tile would use only a few bytes of each line of the cache.
    if reads < _FEWEST_READS:
        return False
    steps = (length, *(stride for stride, own in zip(strides, dims) if own not in ((), walked)))
    is_aligned = length.is_number and all(each % _ALIGNED_ELEMENTS == 0 for each in steps)
    return strides[dims.index(walked)] != 1 or not is_aligned


def _aligned(case: KernelCase, x: ir.TensorBox, dim: int) -> ir.Pointwise:
    """Returns a copy in which ``dim`` is innermost, and goes on to the end of its last block."""
    size, loader, length = list(x.get_size()), x.make_loader(), x.get_size()[dim]
    block = min(max(ceil_pow2(int(length)), SMALLEST_BLOCK), LARGEST_BLOCK) if length.is_number else LARGEST_BLOCK
    size[dim] = ceil_div(length, block) * block

    def element(index: Index) -> Any:
        return loader([*index[:dim], sympy.Min(index[dim], length - 1), *index[dim + 1 :]])

    order = sorted(range(len(size)), key=lambda each: each == dim)
    return case.inlined(stored(expression(x, size, element, x.get_dtype()), order))


def _pieces(case: KernelCase, x: ir.TensorBox, count: int) -> list[ir.Pointwise]:
    """Returns bfloat16 tensors that add up to a matrix, so that its tiles go straight to the matrix units."""
    loader, order = x.make_loader(), slowest_first(memory_strides(x))

    def piece(number: int) -> ir.Pointwise:
        def element(index: Index) -> Any:
            rest = ops.to_dtype(loader(index), torch.float32, src_dtype=x.get_dtype())
            for _ in range(number):
                rest = ops.sub(rest, rounded(x, rest, torch.float32, torch.bfloat16, torch.float32))
            return ops.to_dtype(rest, torch.bfloat16, src_dtype=torch.float32)

        return case.inlined(stored(expression(x, x.get_size(), element, torch.bfloat16), order))

    return list(map(piece, range(count)))
