"""The safe softmax family.

Stock's attention patterns match ``_safe_softmax`` only in its decomposed form. So it is left to decompose, and what
those patterns did not take is put back together.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.codegen import target
from inductor_ext.codegen.sycl.mapping import can_hold_row
from inductor_ext.codegen.triton import softmax_plan
from inductor_ext.codegen.triton.softmax import NormalisedParts, PartStatistics, Rows, Softmax
from inductor_ext.codegen.triton.tile_buffer import launch
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.family import FLOAT_DTYPES, Call, Family, Stage, decide, define_op
from inductor_ext.lowerings.ir_helpers import (
    Index,
    expression,
    fills_no_vector,
    inlined,
    is_computed,
    storage_of,
    tensor,
    unvectorised,
)
from inductor_ext.lowerings.rounding import as_stored, nearly_unmerged, rounded, unmerged

aten = torch.ops.aten

_NEG_INF = float("-inf")
_MOST_READS = 16  # of the scores, in the straight-line code of a kernel
# The operations whose result is the same in scalar and in vector code.
_EXACT = {
    *("constant", "index_expr", "indirect_indexing", "masked", "where", "abs", "neg", "relu", "maximum", "minimum"),
    *("add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "logical_not", "bitwise_not"),
}


def _lower(x: ir.TensorBox, dim: int, dtype: torch.dtype) -> ir.TensorBox:
    if not x.get_size():
        return stock.squeeze(_lower(stock.unsqueeze(x, 0), 0, dtype))
    dim %= len(x.get_size())
    if not target.uses_triton(x.get_device_or_error()):
        decide("Inductor IR", "the device's code generator is not Triton")
    elif sympy_product(x.get_size()) == 1:
        decide("Inductor IR", "there is one element")
    elif neighbours.feeds_reduction(V.graph.current_node):
        decide("Inductor IR", "in this form it can share a kernel with the reduction that reads it")
    else:
        neighbours.store_if_costly(x, [dim], _MOST_READS)
        scores, may_overflow = _scores(inlined(x), dtype, is_fused=bool(neighbours.operations(x)))
        return _tiled(x, scores, dim, dtype, may_overflow)
    # Each pass over a row must see the same scores, or the row's maximum does not cancel. One pass may take a buffer's
    # values from the registers of the kernel that stores them, and another from memory.
    source = as_stored(x) if isinstance(storage_of(x), ir.ComputedBuffer) else inlined(x)
    scores, may_overflow = _scores(source, dtype, is_fused=is_computed(x))
    values = tensor(scores)
    if target.generator(x.get_device_or_error()) == "cpp" and not neighbours.operations(x) <= _EXACT:
        values.realize()  # or one pass could compute them in vectors, and another one by one
    return stock.to_dtype(_portable(values, dim, dtype, may_overflow), dtype)


def why_aten(x: Tensor, dim: int, dtype: torch.dtype) -> str | None:
    if dtype not in FLOAT_DTYPES or x.is_complex():
        return f"eager has no softmax from {x.dtype} to {dtype}"
    return "the input is empty" if guard_or_false(x.numel() == 0) else None


def _scores(x: ir.Pointwise, dtype: torch.dtype, is_fused: bool) -> tuple[ir.Pointwise, bool]:
    """The input as eager's softmax sees it, in the type to compute in, and whether the cast to ``dtype`` narrows.

    Eager looks for dead rows before that cast, so a row that the cast alone takes to -inf gives NaN. Such elements
    become the lowest value of the wider type here, which no value of ``dtype`` comes near. ``is_fused`` says that the
    same kernel may compute ``x``, whose last product must then not merge with the subtraction of the maximum.
    """
    given, load = x.get_dtype(), x.make_loader()
    narrows = given != dtype and not (given in FLOAT_DTYPES and torch.promote_types(given, dtype) == dtype)
    wide = torch.float64 if torch.float64 in (given, dtype) else torch.float32

    def score(index: Index) -> Any:
        value = ops.to_dtype(load(index), wide, src_dtype=given)
        if not narrows or dtype == wide:
            return nearly_unmerged(value, wide) if is_fused and target.uses_triton(x.get_device_or_error()) else value
        cast, minus_inf = rounded(x, value, wide, dtype, wide), ops.constant(_NEG_INF, wide)
        overflowed = ops.logical_and(ops.eq(cast, minus_inf), ops.ne(value, minus_inf))
        return ops.where(overflowed, ops.constant(torch.finfo(wide).min, wide), cast)

    return expression(x, x.get_size(), score, wide), narrows and dtype != wide


def _portable(scores: ir.TensorBox, dim: int, dtype: torch.dtype, lowest_is_overflow: bool) -> ir.TensorBox:
    wide = scores.get_dtype()
    lowest = torch.finfo(wide).min
    keeps_steps = wide == dtype or _keeps_steps(scores, dim)  # in their own type, the result overwrites them
    if keeps_steps:
        scores.mark_reuse(2)
    is_cpp = target.generator(scores.get_device_or_error()) == "cpp"
    is_scalar = is_cpp and fills_no_vector(neighbours.memory_strides(scores)[dim])
    terms = stock.make_pointwise(unvectorised) if is_scalar else lambda values: values
    top = stock.reduce_amax(terms(scores), dim, keepdims=True)

    def weigh(score: Any, top: Any) -> Any:
        is_dead = ops.eq(top, ops.constant(_NEG_INF, wide))
        return ops.exp(ops.sub(score, ops.where(is_dead, ops.constant(0, wide), top)))

    def invert(total: Any, top: Any) -> Any:
        inverse, zero = ops.reciprocal(total), ops.constant(0, wide)
        if lowest_is_overflow:
            inverse = ops.where(ops.eq(top, ops.constant(lowest, wide)), ops.constant(float("nan"), wide), inverse)
        return ops.where(ops.eq(total, zero), zero, inverse)

    weights = stock.make_pointwise(weigh)(scores, stock.expand(top, scores.get_size()))
    if keeps_steps:
        weights.mark_reuse(2)
    scale = stock.make_pointwise(invert)(stock.sum_(terms(weights), dim, keepdims=True), top)
    probabilities = stock.mul(weights, scale)
    # On a GPU the product could merge, unrounded, with a consumer's subtraction, and ``p - p`` would not be zero.
    return tensor(unmerged(probabilities)) if target.uses_triton(scores.get_device_or_error()) else probabilities


def _keeps_steps(scores: ir.TensorBox, dim: int) -> bool:
    """A SYCL kernel that cannot hold a row computes it again, which spares a buffer as large as the input."""
    device = scores.get_device_or_error()
    if target.generator(device) != "sycl":
        return True
    return can_hold_row(scores.get_size()[dim], device) and neighbours.memory_strides(scores)[dim] == 1


def _tiled(x: ir.TensorBox, scores: ir.Pointwise, dim: int, dtype: torch.dtype, may_overflow: bool) -> ir.TensorBox:
    size, strides = x.get_size(), neighbours.memory_strides(x)
    order = neighbours.slowest_first(strides)
    shape = softmax_plan.SoftmaxShape(
        rows=max(target.hint(sympy_product([*size[:dim], *size[dim + 1 :]])), 1),
        length=max(target.hint(size[dim]), 1),
        is_static=size[dim].is_number,
        run=max(strides[dim], 1),
        aligned=neighbours.alignment(size, strides),
        itemsize=min(max(x.get_dtype().itemsize, 2), dtype.itemsize),
        multiprocessors=target.multiprocessors(x.get_device_or_error()),
    )
    plan = softmax_plan.plan_softmax(shape)
    rows = Rows(scores, dim, order, may_overflow)
    if plan.parts == 1:
        decide("Triton tile kernel", f"one kernel finds dead rows from their sum; {plan}")
        return launch(Softmax(rows, plan), size, neighbours.result_order(order), [dtype])[0]
    decide("Triton tile kernel", f"there are too few rows to fill the device, so two kernels split them; {plan}")
    statistics = PartStatistics(rows, plan)
    partial = launch(statistics, statistics.work, order, [scores.dtype] * 2)
    return launch(NormalisedParts(rows, plan, *map(inlined, partial)), size, neighbours.result_order(order), [dtype])[0]


def _eager(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._safe_softmax(x, dim, dtype)


safe_softmax = define_op(
    "safe_softmax(Tensor x, int dim, ScalarType dtype) -> Tensor",
    eager=_eager,
    fake=_eager,
    lowering=_lower,
    why_aten=why_aten,
)


def _operand(node: Any, op: Any) -> Any:
    return node.args[0] if isinstance(node, fx.Node) and node.target is op else None


def _decomposed(node: fx.Node) -> Call | None:
    """Matches ``where(all(x == -inf, dim), 0, softmax(x, dim))``, in which ``all`` has become ``not any not``."""
    # FX keeps a copy of the overload, which compares unequal to the original.
    if getattr(node.meta.get("original_aten"), "overloadpacket", None) is not aten._safe_softmax:
        return None
    any_live = _operand(_operand(node, aten.where.self), aten.logical_not.default)
    is_masked = _operand(_operand(any_live, aten.any.dim), aten.logical_not.default)
    if (x := _operand(is_masked, aten.eq.Scalar)) is None:
        return None
    return Call(safe_softmax, (x, any_live.args[1], node.meta["val"].dtype))


FAMILY = Family(
    ops=[safe_softmax],
    recognisers={Stage.JOINT: [_decomposed]},
)
