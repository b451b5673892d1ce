"""Mends faults of stock Inductor that our ops run into, in functions for which it has no hook.

Each such function is wrapped once for the whole process. Outside our own compiles the wrappers change nothing.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering, tiling_utils
from torch._inductor.bounds import ValueRangeAnalysis
from torch._inductor.codegen import cpp
from torch._inductor.codegen.triton import TritonKernel, TritonKernelOverrides, TritonScheduling
from torch._inductor.lowering import lowerings
from torch._inductor.utils import sympy_product, sympy_subs
from torch._inductor.virtualized import V
from torch.fx.experimental.sym_node import magic_methods, method_to_operator
from torch.utils._sympy.functions import FloorDiv, Mod, ModularIndexing, PythonMod
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from inductor_ext.codegen.arithmetic import HALF_DTYPES
from inductor_ext.codegen.triton import builds
from inductor_ext.lowerings.ir_helpers import storage_of
from inductor_ext.lowerings.provenance import packet_of

_DIVISIONS = (FloorDiv, Mod, ModularIndexing, PythonMod)
_MANY_MASKED_LOADS = 16  # a padded 3 x 3 max pool that saves its indices makes 18
_is_on = ContextVar("inductor_ext mends stock", default=False)


@contextlib.contextmanager
def mended(is_on: bool) -> Iterator[None]:
    """Turns the wrappers on or off for this thread."""
    _install()
    outer = _is_on.set(is_on)
    try:
        yield
    finally:
        _is_on.reset(outer)


def _reshape_with_fixed_strides(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> ir.IRNode:
    """Makes a buffer keep the strides that it has when it is reshaped.

    Stock works out a reshape's strides from a layout that it has padded but not yet fixed. It may then give the buffer
    other strides, and the reshape reads the wrong elements. A pool, a flatten and a sum show it with torch 2.11.
    """
    view = stock(*args, **kwargs)
    buffer = storage_of(view)
    if (
        isinstance(view, ir.ReinterpretView)
        and isinstance(buffer, ir.Buffer)
        and isinstance(buffer.layout, ir.FlexibleLayout)
    ):
        buffer.freeze_layout_with_exact_strides(buffer.layout.stride)
    return view


def _split_by_value(stock: Callable[..., Any], node: Any, rows: sympy.Expr, *args: Any, **kwargs: Any) -> Any:
    """Lets the tiling of a fused reduction see that a node has one element for each row.

    Stock compares the two counts by their spelling, and fails an assertion if one is ``t*(s + 1)`` and one ``s*t + t``.
    """
    elements = sympy_product(node._body.sizes[0])
    is_same = V.graph.sizevars.simplify(elements) == V.graph.sizevars.simplify(rows)
    return stock(node, elements if is_same else rows, *args, **kwargs)


def _branch_with_traced_strides(stock: Callable[..., Any], *args: Any) -> Any:
    """Gives each operand of a ``cond`` or a ``switch`` the strides with which its branches were traced.

    Stock compiles the branches for those strides, but passes an operand as it lies. A kernel of ours that writes
    channels last, or a buffer whose strides are padded, then fails the branch's check.
    """
    *selector_and_branches, operands = args
    traced: Any = V.graph.current_node.args[-1]
    laid_out = [
        ir.ExternKernel.require_exact_strides(operand, node.meta["val"].stride(), allow_padding=False)
        if isinstance(operand, ir.TensorBox)
        else operand
        for operand, node in zip(operands, traced, strict=True)
    ]
    return stock(*selector_and_branches, laid_out)


def _arithmetic_on_sizes(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the traced result of arithmetic on sizes if that result is a plain number.

    Our convolution fixes its number of channels after earlier ops have computed with that size as a symbol. The size
    then reaches stock's lowerings as a Python int, and some of them, such as that of ``%``, take only sympy's numbers.
    """
    node = V.graph.current_node
    traced = node.meta.get("val") if node else None
    return traced if isinstance(traced, int | float) else stock(*args, **kwargs)


def _size_as_a_factor(stock: Callable[..., Any], size: ir.IndexingConstant) -> Any:
    """Keeps a symbolic size in float32 where it multiplies or divides half-precision values, as eager does.

    Stock's C++, and its Triton in torch 2.14, round the size to the type of the values. In float16 a large size becomes
    infinite, and the gradient of a global average pool over that many elements becomes zero.
    """
    node = V.graph.current_node
    is_factor = node and packet_of(node) in (torch.ops.aten.mul, torch.ops.aten.div)
    if is_factor and size.dtype in HALF_DTYPES:
        size = ir.IndexingConstant(index=size.index, dtype=torch.float32, device=size.device)
    return stock(size)


def _order_of_symbolic_strides(stock: Callable[..., Any], strides: Sequence[Any], shape_env: Any = None) -> Any:
    """Orders symbolic strides by their example values, where stock would ask sympy which of two is larger.

    Sympy cannot tell, and raises. Stock asks when it makes a view channels last for a conv2d, such as a slice of our
    conv1d's result.
    """
    is_symbolic = any(isinstance(stride, sympy.Expr) and stride.free_symbols for stride in strides)
    return stock(strides, shape_env or (V.graph.sizevars.shape_env if is_symbolic else None))


def _reduction_of_nothing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives a reduction the plain length 0 in place of a symbolic length that guards have fixed at zero.

    Stock builds a loop over such a length, and raises on its empty range. A slice of our conv1d's result can have one.
    """
    parts = stock(*args, **kwargs)
    lengths = map(sympy.sympify, parts["reduction_ranges"])
    return parts | {"reduction_ranges": [sympy.S.Zero if bound_sympy(each).upper == 0 else each for each in lengths]}


def _range_of_sum(stock: Callable[..., Any], a: Any, b: Any) -> Any:
    """Lets the analysis of value ranges add opposite infinities, on which stock fails an assertion.

    Our rounding subtracts one multiple of a value from another, and that value may be the -inf of a ``masked_fill``.
    """
    a, b = ValueRanges.wrap(a), ValueRanges.wrap(b)
    is_undefined = {sympy.oo, -sympy.oo} in ({a.lower, b.lower}, {a.upper, b.upper})
    return ValueRanges.unknown() if is_undefined else stock(a, b)


def _stride_in_a_loop(
    stock: Callable[..., Any], index: sympy.Expr, variable: sympy.Symbol, vector_length: int | None = None
) -> sympy.Expr:
    """Finds how far an index moves in one step of a C++ loop, as stock does, but gives ``sympy.simplify`` less to do.

    Stock simplifies the whole index, which takes minutes for a flattened roll of a permuted tensor with symbolic sizes.
    Terms without the variable cancel, and a term that divides the variable by a size has no constant stride to find.
    """
    if index.is_Add:
        index = index.as_independent(variable, as_Add=True)[1]
    if vector_length and _divides_by_a_size(index, variable):
        # Some quotients, such as ``variable // 16``, are constant within one vector.
        within_vector = importlib.import_module(stock.__module__).simplify_index_in_vec_range
        innermost = [each for each in index.atoms(*_DIVISIONS) if each.args[0] == variable]
        index = index.xreplace({each: within_vector(each, variable, vector_length) for each in innermost})
    if _divides_by_a_size(index, variable):
        return sympy_subs(index, {variable: variable + 1}) - index
    return stock(index, variable, vector_length)


def _divides_by_a_size(index: sympy.Expr, variable: sympy.Symbol) -> bool:
    return any(
        each.args[0].has(variable) and not all(divisor.is_number for divisor in each.args[1:])
        for each in index.atoms(*_DIVISIONS)
    )


def _reduction_with_a_tail(stock: Callable[..., Any], kernel: Any, has_tail: bool, vectorised: Any) -> Any:
    """Makes a C++ reduction store a partial vector in the last step of a vectorised loop over its results.

    Stock does so only if the loop of the reduction lies directly inside that loop. With another loop between the two it
    stores a whole vector, past the end of the row. The weighted sum after a softmax can have such loops.
    """
    is_over_results = vectorised is not None and not vectorised.is_reduction
    has_tail = has_tail or (is_over_results and any(loop.is_reduction for loop in kernel.loop_nest.loops))
    return stock(kernel, has_tail, vectorised)


def _one_vector_axis(stock: Callable[..., Any], selector: Any, functions: Any, sizes: Any, *rest: Any) -> list[int]:
    """Vectorises a C++ reduction along its own axis alone if it makes many masked loads, as a fused max pool does.

    Stock may tile two axes, and then spells the loop's body out four times to cover their ends. That can take a minute
    to build. The tiles do not speed up the masked loads, because stock transposes only loads that have no mask.
    """
    axes = stock(selector, functions, sizes, *rest)
    if len(axes) == 1 or not any(reduced for _, reduced in sizes):
        return axes
    masked_loads = sum(len(body.subblocks) for body in cpp._get_loop_body(functions))
    return axes[-1:] if masked_loads >= _MANY_MASKED_LOADS else axes


def _position_within_a_tile(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> str:
    """Makes a C++ ``argmax`` over transposed tiles count each step in a tile. Torch 2.11 gives the tile's start."""
    if kwargs.get("index") is not None:
        kwargs["index"] = kernel.transform_indexing(kwargs["index"])
    return stock(kernel, *args, **kwargs)


def _reduction_with_row_masks(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the masks of a Triton kernel's rows on the results of its reductions.

    Stock drops them when a reduction fits in one block. A row past the end of the tensor holds the reduction's initial
    value, so an index computed from the result, such as that of a split max pool, fails its bounds check in that row.
    """
    results = stock(kernel, *args, **kwargs)
    for result in results if isinstance(results, tuple) else [results]:
        result.mask_vars.update(f"{tree.prefix}mask" for tree in kernel.range_trees if not tree.is_reduction)
    return results


def _masked_value_in_a_register(stock: Callable[..., Any], mask: Any, body: Any, other: Any) -> Any:
    """Applies the mask of a pad or a concatenation to a value that the same Triton kernel has computed.

    Torch 2.11 leaves the mask to the load of that value, but a kernel does not load what it still holds in a register.
    """
    result = stock(mask, body, other)
    if any(result is held for held in V.kernel.cse.store_cache.values()):
        return V.ops.where(mask, result, V.ops.constant(other, result.dtype))
    return result


def _marked_kernel(stock: Callable[..., Any], scheduling: Any, source: str, *rest: Any) -> str:
    """Marks each Triton kernel, so that ``builds`` works around the faults of Triton and ptxas when it is built."""
    return stock(scheduling, builds.marked(source), *rest)


def _wrapped(stock: Callable[..., Any], mend: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return mend(stock, *args, **kwargs) if _is_on.get() else stock(*args, **kwargs)

    return wrapper


@functools.cache
def _install() -> None:
    create = _wrapped(vars(ir.View)["create"].__func__, _reshape_with_fixed_strides)
    ir.View.create = classmethod(create)  # type: ignore[method-assign,assignment]
    ir.IndexingConstant.make_loader = _wrapped(ir.IndexingConstant.make_loader, _size_as_a_factor)  # type: ignore[method-assign]
    ir.get_stride_order = _wrapped(ir.get_stride_order, _order_of_symbolic_strides)
    lowering._make_reduction_inner = _wrapped(lowering._make_reduction_inner, _reduction_of_nothing)
    tiling_utils.get_pw_red_splits = _wrapped(tiling_utils.get_pw_red_splits, _split_by_value)
    ValueRangeAnalysis.add = staticmethod(_wrapped(ValueRangeAnalysis.add, _range_of_sum))  # type: ignore[method-assign]
    cpp.stride_at_vec_range = _wrapped(cpp.stride_at_vec_range, _stride_in_a_loop)  # type: ignore[assignment]
    aggregate = _wrapped(cpp.CppKernelProxy.aggregate_reduction_buffers, _reduction_with_a_tail)
    cpp.CppKernelProxy.aggregate_reduction_buffers = aggregate  # type: ignore[method-assign]
    select = _wrapped(cpp.TilingSelect._select_tiling_indices, _one_vector_axis)
    cpp.TilingSelect._select_tiling_indices = select  # type: ignore[method-assign]
    if not hasattr(cpp.CppTile2DKernel, "_adjust_argreduce_index"):  # with this method, stock counts those steps
        combine = _wrapped(cpp.CppTile2DKernel.reduction_combine_vec, _position_within_a_tile)
        cpp.CppTile2DKernel.reduction_combine_vec = combine  # type: ignore[method-assign]
    TritonKernel.reduction = _wrapped(TritonKernel.reduction, _reduction_with_row_masks)  # type: ignore[method-assign]
    masked = _wrapped(TritonKernelOverrides.masked, _masked_value_in_a_register)
    TritonKernelOverrides.masked = staticmethod(masked)  # type: ignore[method-assign]
    TritonScheduling.define_kernel = _wrapped(TritonScheduling.define_kernel, _marked_kernel)  # type: ignore[method-assign]
    for arithmetic in set(map(method_to_operator, magic_methods)):
        lowerings[arithmetic] = _wrapped(lowerings[arithmetic], _arithmetic_on_sizes)
    for op in [op for op in lowerings if isinstance(op, torch._ops.HigherOrderOperator)]:
        if op.name() in ("cond", "switch"):  # torch 2.11 has no switch
            lowerings[op] = _wrapped(lowerings[op], _branch_with_traced_strides)
