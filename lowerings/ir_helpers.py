"""Small pieces of Inductor IR that the op families share."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import config, dependencies, ir
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import ops

from inductor_ext.codegen.target import generator, uses_triton

Index = Sequence[sympy.Expr]
Loader = Callable[[Index], Any]

UNROLL_LIMIT = 16


def expression(like: ir.IRNode, size: Sequence[sympy.Expr], load: Loader, dtype: torch.dtype) -> ir.Pointwise:
    return ir.Pointwise(device=like.get_device_or_error(), dtype=dtype, inner_fn=load, ranges=list(size))


def inlined(x: ir.IRNode) -> ir.Pointwise:
    """``x`` as an expression that is evaluated wherever it is read."""
    return expression(x, x.get_size(), x.make_loader(), x.get_dtype())


def tensor(values: ir.Pointwise) -> ir.TensorBox:
    return ir.Pointwise.create(device=values.device, dtype=values.dtype, inner_fn=values.inner_fn, ranges=values.ranges)


def realized(result: ir.TensorBox) -> ir.TensorBox:
    result.realize()  # or a consumer that broadcasts would redo the whole window for each of its elements
    return result


def memory_order(rank: int, channels_last: bool, channel_dim: int = 1) -> list[int]:
    """The dimensions of a dense tensor, slowest first."""
    return sorted(range(rank), key=lambda dim: channels_last and dim == channel_dim)


def stored(values: ir.Pointwise, order: Sequence[int]) -> ir.TensorBox:
    """A buffer of ``values``, with its dimensions in ``order``, slowest first."""
    result: Any = realized(tensor(values))
    result.data.data.freeze_layout_with_fill_order(order[::-1])
    return result


def reduce(
    like: ir.IRNode,
    kind: Any,
    dtype: torch.dtype,
    size: Sequence[sympy.Expr],
    over: Sequence[sympy.Expr],
    term: Callable[[Index, Index], Any],
    has_plain_loads: bool = False,
) -> ir.TensorBox:
    """Reduces ``term(index, inner index)``, whose type is ``dtype``. In Triton a few terms make no loop."""
    # The C++ generator spends about a tenth of a second in sympy on each unrolled load with bin arithmetic.
    is_cheap = has_plain_loads or uses_triton(like.get_device_or_error())
    unrolled = UNROLL_LIMIT + 1 if is_cheap else config.unroll_reductions_threshold
    is_cpp_loop = generator(like.get_device_or_error()) == "cpp" and not _is_below(sympy_product(over), unrolled)
    if is_cpp_loop and fills_no_vector(_run_of_results(term, size, over)):
        term = _as_scalar_loop(term)
    with config.patch(unroll_reductions_threshold=unrolled):
        result: Any = ir.Reduction.create(like.get_device_or_error(), dtype, dtype, term, size, over, kind)
    if isinstance(result.data.data, ir.Reduction):
        result.realize()
    return result


def _is_below(count: sympy.Expr, limit: int) -> bool:
    return bool(count.is_number and count < limit)


def fills_no_vector(run: int) -> bool:
    """Whether a C++ reduction must stay scalar, if ``run`` of its results have their terms side by side in memory.

    With less than a vector, the C++ generator counts no outer iterations, and starts its threads anew for each result.
    """
    return bool(isa := pick_vec_isa()) and 1 < run < isa.nelements()


def _run_of_results(term: Callable[[Index, Index], Any], size: Index, over: Index) -> int:
    with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        accesses = dependencies.extract_read_writes(term, size, over)
    reads = [dep.index for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep)]
    largest = max(reads, key=lambda index: len(index.free_symbols), default=sympy.S.Zero)
    dims = zip(accesses.range_vars or (), map(sympy.sympify, size))
    return next((int(extent) for at, extent in dims if extent.is_number and extent > 1 and largest.coeff(at) == 1), 1)


def _as_scalar_loop(term: Callable[[Index, Index], Any]) -> Callable[[Index, Index], Any]:
    return lambda index, inner: unvectorised(term(index, inner))


def unvectorised(value: Any) -> Any:
    """``value``, in a loop that the C++ generator leaves scalar, as it does any loop that holds an int16."""
    either = ops.to_dtype(ops.to_dtype(ops.eq(value, value), torch.int16), torch.bool)
    return ops.where(either, value, value)


def storage_of(x: ir.IRNode) -> ir.IRNode:
    """The buffer or the expression that ``x`` is, or is a view of."""
    while isinstance(x, (ir.MutableBox, ir.BaseView)):
        x = x.data
    return x


def is_computed(x: ir.IRNode) -> bool:
    """Whether ``x`` is, or is a view of, the result of code that Inductor generates."""
    return isinstance(storage_of(x), (ir.Loops, ir.ComputedBuffer))
