"""States a resize and its gradient as folds of separable windows."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext.codegen.common.folds import Sum
from inductor_ext.codegen.common.target import target_of
from inductor_ext.codegen.common.windows.resampling import Resampling
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, reduce, stored
from inductor_ext.lowerings.common.separable.cases import Separable, scaled
from inductor_ext.lowerings.resize.modes import Method
from inductor_ext.lowerings.resize.sources import Sources


@dataclass(frozen=True)
class Operands:
    """An example operand of a resize or of its gradient, from which we tell whether ATen has to compute it."""

    x: Tensor
    plane: Sequence[Any]  # This is the size of the resized dimensions before the resize.
    resized: Sequence[Any]
    method: Method


@dataclass(frozen=True)
class Rivalry:
    """A resize that we could compile, and for which we ask whether ATen is faster."""

    x: Tensor
    method: Method
    is_gradient: bool

    @property
    def is_in_cpp(self) -> bool:
        """A package from AOTInductor does not count, since it cannot call our ops."""
        return target_of(self.x).has_explicit_vectors and not V.aot_compilation


def _windows(plane: Sequence[Any], resized: Sequence[Any], method: Method, is_gradient: bool) -> dict[int, Resampling]:
    example = V.graph.current_node.all_input_nodes[0].meta["val"]
    plane, resized = ([V.graph.sizevars.simplify(sympy.sympify(each)) for each in sizes] for sizes in (plane, resized))
    return Sources(example, plane, resized, method, is_gradient).windows()


def forward(x: ir.TensorBox, size: Sequence[Any], method: Method) -> Separable:
    windows, dtype = _windows(x.get_size()[2:], size, method, is_gradient=False), x.get_dtype()
    common = f"{method.mode} resize", x, [inlined(x)], windows, Sum(dtype), [dtype]
    if not (method.is_antialiased and windows):
        return Separable(*common, is_a_selection=method.is_nearest)
    tables = {dim: _inverse_totals(x, window) for dim, window in windows.items()}
    return Separable(*common, lambda state, index: [state[0] * _normaliser(tables, index)], list(tables.values()))


def gradient(grad: ir.TensorBox, plane: Sequence[Any], method: Method) -> Separable:
    windows, dtype = _windows(plane, grad.get_size()[2:], method, is_gradient=True), grad.get_dtype()
    tables = {dim: _inverse_totals(grad, window) for dim, window in windows.items() if method.is_antialiased}
    source = scaled(grad, functools.partial(_normaliser, tables)) if tables else inlined(grad)
    readers = {dim: window.transposed() for dim, window in windows.items()}
    return Separable(f"{method.mode} resize gradient", grad, [source], readers, Sum(dtype), [dtype])


def _normaliser(tables: Mapping[int, ir.Pointwise], index: Index) -> Any:
    """Returns the factor by which the weights of an antialiased output add up to 1."""
    return functools.reduce(ops.mul, [table.inner_fn([index[dim]]) for dim, table in tables.items()])


def _inverse_totals(like: ir.TensorBox, window: Resampling) -> ir.Pointwise:
    def weight(index: Index, inner: Index) -> Any:
        tap = window.tap(sympy.sympify(index[0]), sympy.sympify(inner[0]))
        return ops.where(tap.inside, tap.weight, window.constant(0))

    total = reduce(like, "sum", window.dtype, [window.bins], [window.widest], weight).make_loader()

    def inverse(index: Index) -> Any:
        is_zero = ops.eq(total(index), window.constant(0))
        return ops.where(is_zero, window.constant(1), ops.reciprocal(total(index)))

    name = stored(expression(like, [window.bins], inverse, window.dtype), [0]).get_name()
    # The buffer's own loader would compute the totals again at each read, because they depend on no other buffer.
    return expression(like, [window.bins], lambda index: ops.load(name, index[0]), window.dtype)
