"""Mends faults in stock's C++ generator that our graphs run into."""

import importlib
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor.codegen import cpp
from torch._inductor.utils import sympy_subs
from torch.utils._sympy.functions import FloorDiv, Mod, ModularIndexing, PythonMod

from inductor_ext._core.compat.patches import PatchSet

CPP_MENDS: PatchSet[bool] = PatchSet("mends of the C++ generator")

_DIVISIONS = (FloorDiv, Mod, ModularIndexing, PythonMod)
_MANY_MASKED_LOADS = 16  # A padded 3 x 3 max pool that saves its indices makes 18 masked loads.


@CPP_MENDS.wraps("torch._inductor.codegen.cpp.stride_at_vec_range", until="stock finds a stride without sympy.simplify")
def stride_in_a_loop(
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


@CPP_MENDS.wraps(
    "torch._inductor.codegen.cpp.CppKernelProxy.aggregate_reduction_buffers",
    until="stock finds the tail of a vectorised loop at any depth",
)
def reduction_with_a_tail(stock: Callable[..., Any], kernel: Any, has_tail: bool, vectorised: Any) -> Any:
    """Makes a C++ reduction store a partial vector in the last step of a vectorised loop over its results.

    Stock does so only if the loop of the reduction lies directly inside that loop. With another loop between the two it
    stores a whole vector, past the end of the row. The weighted sum after a softmax can have such loops.
    """
    is_over_results = vectorised is not None and not vectorised.is_reduction
    has_tail = has_tail or (is_over_results and any(loop.is_reduction for loop in kernel.loop_nest.loops))
    return stock(kernel, has_tail, vectorised)


@CPP_MENDS.wraps(
    "torch._inductor.codegen.cpp.TilingSelect._select_tiling_indices",
    until="stock weighs the size of a loop's body before it tiles two axes",
)
def one_vector_axis(stock: Callable[..., Any], selector: Any, functions: Any, sizes: Any, *rest: Any) -> list[int]:
    """Vectorises a C++ reduction along its own axis alone if it makes many masked loads, as a fused max pool does.

    Stock may tile two axes, and then spells the loop's body out four times to cover their ends. That can take a minute
    to build. The tiles do not speed up the masked loads, because stock transposes only loads that have no mask.
    """
    axes = stock(selector, functions, sizes, *rest)
    if len(axes) == 1 or not any(reduced for _, reduced in sizes):
        return axes
    masked_loads = sum(len(body.subblocks) for body in cpp._get_loop_body(functions))
    return axes[-1:] if masked_loads >= _MANY_MASKED_LOADS else axes


@CPP_MENDS.wraps(
    "torch._inductor.codegen.cpp.CppTile2DKernel.reduction_combine_vec",
    is_needed=not hasattr(cpp.CppTile2DKernel, "_adjust_argreduce_index"),
    until="torch 2.11 is no longer supported",
)
def position_within_a_tile(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> str:
    """Makes a C++ ``argmax`` over transposed tiles count each step in a tile. Torch 2.11 gives the tile's start."""
    if kwargs.get("index") is not None:
        kwargs["index"] = kernel.transform_indexing(kwargs["index"])
    return stock(kernel, *args, **kwargs)


@CPP_MENDS.wraps(
    "torch._inductor.codegen.cpp.CppVecOverrides.masked",
    is_needed=torch.__version__ < "2.14",
    until="torch 2.13 is no longer supported",
)
def masked_scalar_stays_a_scalar(stock: Callable[..., Any], mask: Any, body: Callable[[], Any], other: Any) -> Any:
    """Keeps a scalar that is read under a vector of masks from counting as a vector in its other uses.

    Torch 2.11 marks the scalar in place of the result. If the kernel uses that scalar again, its C++ does not build.
    """
    seen = []

    def watched_body() -> Any:
        value = body()
        seen.append((value, value.is_vec))
        return value

    result = stock(mask, watched_body, other)
    for value, was_vector in seen:
        value.is_vec = was_vector
    return result
