"""Builds the small pieces of Inductor IR that the families share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, dependencies, ir
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import ops

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.cpp_workarounds import fills_no_vector, unvectorised
from inductor_ext.lowerings.common.layouts import accesses_of

Index = Sequence[sympy.Expr]
Loader = Callable[[Index], Any]

UNROLL_LIMIT = 16  # A reduction of up to this many terms can be written without a loop.


def expression(like: ir.IRNode, size: Sequence[sympy.Expr], load: Loader, dtype: torch.dtype) -> ir.Pointwise:
    return ir.Pointwise(device=like.get_device_or_error(), dtype=dtype, inner_fn=load, ranges=list(size))


def inlined(x: ir.IRNode) -> ir.Pointwise:
    """Returns ``x`` as an expression that is evaluated wherever it is read."""
    return expression(x, x.get_size(), x.make_loader(), x.get_dtype())


def widened(source: ir.Pointwise, index: Index) -> Any:
    """Returns an element of ``source`` in the type in which kernels compute."""
    return ops.to_dtype(source.inner_fn(index), compute_dtype(source.dtype), src_dtype=source.dtype)


def in_compute_dtype(x: ir.IRNode) -> ir.Pointwise:
    """Works like ``inlined``, and converts ``x`` to the type in which kernels compute."""
    return expression(x, x.get_size(), functools.partial(widened, inlined(x)), compute_dtype(x.get_dtype()))


def tensor(values: ir.Pointwise) -> ir.TensorBox:
    return ir.Pointwise.create(device=values.device, dtype=values.dtype, inner_fn=values.inner_fn, ranges=values.ranges)


def realized(result: ir.TensorBox) -> ir.TensorBox:
    """Gives ``result`` a buffer. Otherwise a consumer that broadcasts it would compute it again for each element."""
    result.realize()
    return result


def stored(values: ir.Pointwise, order: Sequence[int]) -> ir.TensorBox:
    """Returns a buffer of ``values``, with its dimensions in ``order``, slowest first."""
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
    """Reduces ``term(index, inner_index)``, which has the type ``dtype``, over the sizes ``over``.

    A reduction of a few terms is unrolled, if the target generates such code quickly or if ``has_plain_loads`` is set.
    """
    target, count = target_of(like), sympy_product(over)
    # The C++ generator spends about a tenth of a second in sympy on each unrolled load with bin arithmetic.
    unrolled = UNROLL_LIMIT + 1 if has_plain_loads or target.unrolls_cheaply else config.unroll_reductions_threshold
    is_loop = not (count.is_number and count < unrolled)
    if is_loop and target.has_explicit_vectors and fills_no_vector(target, _run_of_results(term, size, over)):
        term = _as_scalar_loop(term)
    with config.patch(unroll_reductions_threshold=unrolled):
        result: Any = ir.Reduction.create(like.get_device_or_error(), dtype, dtype, term, size, over, kind)
    if isinstance(result.data.data, ir.Reduction):
        result.realize()
    return result


def _run_of_results(term: Callable[[Index, Index], Any], size: Index, over: Index) -> int:
    """Returns how many results have their terms side by side in memory, in the largest buffer that ``term`` reads."""
    accesses = accesses_of(term, size, over)
    reads = [dep.index for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep)]
    largest = max(reads, key=lambda index: len(index.free_symbols), default=sympy.S.Zero)
    dims = zip(accesses.range_vars or (), map(sympy.sympify, size))
    return next((int(extent) for at, extent in dims if extent.is_number and extent > 1 and largest.coeff(at) == 1), 1)


def _as_scalar_loop(term: Callable[[Index, Index], Any]) -> Callable[[Index, Index], Any]:
    return lambda index, inner: unvectorised(term(index, inner))
