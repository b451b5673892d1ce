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
from inductor_ext.codegen.common.formula import Term, loads_in, terms_in
from inductor_ext.codegen.triton.attention.plan import LARGEST_BLOCK, SMALLEST_BLOCK, AttentionPlan
from inductor_ext.codegen.triton.attention.tiles import Inputs
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.attention.pointwise import COSTLY
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, stored, tensor
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides, slowest_first
from inductor_ext.lowerings.common.producers import operation_count, operations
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
    indices, tensors, padded, pieces = shared_indices(case), [], {}, {}
    for number, x in enumerate(case.tensors):
        if number in indices:
            tensors.append(_shared(_short_indices, case, number, indices[number]))
        elif _is_worth_inlining(case, x, [each for each in loads if each.args[0] == number], uses):
            freeze_layout(x)
            tensors.append(case.inlined(x))
        else:
            tensors.append(_shared(_in_memory, case, number))
    _, walked = work.held_and_walked
    for each in loads:
        number = each.args[0]
        is_only_use = sum(other.args[0] == number for other in loads) == 1
        is_side = all(each != use.matrix.element for use in uses) and not (work.output and each == work.output.element)
        if is_only_use and is_side and number not in indices and _loads_slowly(case, each):
            tensors[number], padded[number] = _shared(_aligned, case, number, each.args.index(walked) - 1), walked
    for use in sorted(uses, key=lambda use: use.precision.pieces):
        if is_cut_beforehand(case, use):
            number = use.matrix.element.args[0]
            pieces[number] = _shared(_pieces, case, number, use.precision.pieces_of(use.matrix.dtype))
    return Inputs(case.device, tensors, [*case.sizes, sympy.Integer(plan.parts)], pieces, padded, set(indices))


def shared_indices(case: KernelCase) -> dict[int, int]:
    """Finds the tensors that only hold a gather's index for each query and key, and that heads or samples share.

    Returns the size of the dimension that each of them indexes, if that size fits 16 bits.
    """
    work, roots = case.work, list(terms_in(case.work))
    # For each tensor, it holds the sizes of the dimensions that it indexes, and None for any other use.
    uses: dict[int, set[Any]] = {root.args[0]: {None} for root in roots if root.op == "load"}
    for reader in dict.fromkeys(part for root in roots for part in root.parts):
        for dim, operand in enumerate(reader.args, -1):
            if isinstance(operand, Term) and operand.op == "load":
                is_tile = not any(map(operand.axes.isdisjoint, (work.queries, work.keys)))
                is_index = reader.op == "load" and is_tile and not operand.axes.issuperset(work.rows)
                size = case.tensors[reader.args[0]].get_size()[dim] if is_index else None
                uses.setdefault(operand.args[0], set()).add(size)
    return {
        number: int(size)
        for number, (size, *others) in uses.items()
        if not others and isinstance(size, (int, sympy.Integer)) and size <= torch.iinfo(torch.int16).max
    }


def _short_indices(case: KernelCase, x: ir.TensorBox, size: int) -> ir.Pointwise:
    """Returns a copy of indices that is checked once and stored in 16 bits, because every program reads all of it."""
    load = x.make_loader()

    def checked(index: Index) -> Any:
        return ops.to_dtype(ops.index_expr(ops.indirect_indexing(load(index), size), torch.int32), torch.int16)

    short = _in_memory(case, tensor(expression(x, x.get_size(), checked, torch.int16))).inner_fn
    return case.inlined(expression(x, x.get_size(), lambda index: ops.to_dtype(short(index), torch.int32), torch.int32))


def _in_memory(case: KernelCase, x: ir.TensorBox) -> ir.Pointwise:
    """Gives ``x`` a buffer, and returns the expression that loads from it."""
    if x.get_read_names() or not x.get_size():
        x.realize()
        freeze_layout(x)
        return case.inlined(x)
    # The loader of a buffer that reads nothing computes the value again, but a view of that buffer loads it.
    storage, layout = ir.as_storage_and_layout(stored(inlined(x), range(len(x.get_size()))))
    return case.inlined(ir.ReinterpretView(data=storage, layout=layout))


def _is_worth_inlining(case: KernelCase, x: ir.TensorBox, loads: Sequence[Term], uses: Sequence[MatrixUse]) -> bool:
    """Whether the kernel should compute ``x`` itself. It does if it reads ``x`` once, or if ``x`` is cheap to make."""
    if not isinstance(storage_of(x), ir.Loops):
        return True
    own = [use for use in uses if use.matrix.element in loads]
    is_read_once = len(own) == len(loads) and not any(use.is_walked for use in own)
    # A side with an element for each score is read once too. It may rearrange one tensor, as a relative shift does.
    is_as_large = len(loads) == 1 and loads[0].axes.issuperset(case.work.rows + case.work.keys)
    most_tensors = 1 if is_as_large else 0
    is_cheap_side = not own and len(x.get_read_names()) <= most_tensors and COSTLY.isdisjoint(operations(x))
    return (is_read_once or is_cheap_side) and operation_count(x) <= _MOST_INLINED_OPERATIONS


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
