"""Gives plain attention to the vendor's fused kernels, which are behind ``scaled_dot_product_attention``."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from inductor_ext.codegen.common.arithmetic import traced_hint
from inductor_ext.codegen.common.attention import Result
from inductor_ext.codegen.common.formula import Dims, Term, numbered, tensors_in
from inductor_ext.lowerings.attention.eager import Space
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.attention.plain import Plain
from inductor_ext.lowerings.attention.region import Region
from inductor_ext.lowerings.common.layouts import slowest_first


class VendorCall(NamedTuple):
    """A traced call of SDPA, with its backward. These are the arguments of ``Editor.insert``."""

    traced: fx.GraphModule
    args: list[Any]
    places: list[fx.Node]


def vendor_call(region: Region, plain: Plain, editor: Editor) -> VendorCall | None:
    """Returns None if SDPA has no fused kernel for these operands."""
    of_queries, of_keys, of_values = (each.element.axes for each in plain.matrices)
    others = [axis for axis in region.rows if axis not in region.queries]
    if not of_queries.issuperset(region.rows) or of_keys.intersection(others) != of_values.intersection(others):
        return None
    shared = tuple(axis for axis in others if axis in of_keys)
    batch, key_heads = shared[:-1], shared[-1:]
    heads = (*key_heads, *(axis for axis in others if axis not in shared))
    query_dims, key_dims = (batch, heads, region.queries), (batch, key_heads, region.keys)
    dims = [(*own, (each.feature,)) for own, each in zip((query_dims, key_dims, key_dims), plain.matrices)]
    output_dims = (*query_dims, (plain.matrices[2].feature,))
    seed = region.gradients.of_rows if region.gradients else None
    nodes = tensors_in((plain.matrices, plain.mask, seed))
    matrices, mask, seed = numbered((plain.matrices, plain.mask, seed), nodes)
    device, results = region.candidate.quotient.meta["val"].device, [each.result for each in region.exits]

    def attend(*args: Any) -> list[Tensor]:
        space = Space(args[: len(nodes)], args[len(nodes) :], device)
        operands = [space.arranged(space.stored(each.element), own) for each, own in zip(matrices, dims)]
        operands = [each.detach().requires_grad_() for each in operands] if seed else operands
        added = mask and _additive_mask(space, mask, (*query_dims, region.keys), region.is_safe)
        q, k, v = operands
        with torch.enable_grad():
            output = F.scaled_dot_product_attention(
                q, k, v, added, is_causal=plain.is_causal, scale=plain.scale, enable_gqa=heads != key_heads
            )
        values = [(output.detach(), output_dims)]
        if seed:
            of_output = _laid_out_like(output, space.arranged(space.stored(seed.element), output_dims))
            gradients = torch.autograd.grad(output, operands, of_output)
            values += [(_times(gradients[number], factor), dims[number]) for number, factor in plain.gradients]
        return [_as_result(space, *value, result) for value, result in zip(values, results, strict=True)]

    args = [*nodes, *map(editor.size, region.axes.sizes)]
    traced = editor.trace(attend, *args)
    is_fused = any("_scaled_dot_product_" in str(node.target) for node in traced.graph.nodes)
    return VendorCall(traced, args, [each.node for each in region.exits]) if is_fused else None


def _additive_mask(space: Space, mask: Term, dims: Dims, is_safe: bool) -> Tensor:
    """SDPA gives zeros for a dead row, where the plain softmax gives NaN. So such a row of the mask becomes NaN."""
    value = space.arranged(space(mask), tuple(() if mask.axes.isdisjoint(dim) else dim for dim in dims))
    return value if is_safe else value.masked_fill(value.amax(-1, keepdim=True) == -math.inf, math.nan)


def _laid_out_like(output: Tensor, gradient: Tensor) -> Tensor:
    """cuDNN's backward can give wrong results for a gradient whose layout is not that of the output."""
    return _in_order(gradient, slowest_first(list(map(traced_hint, output.stride()))))


def _in_order(value: Tensor, order: Sequence[int]) -> Tensor:
    """Returns a dense tensor whose dimensions lie in memory in ``order``, from the slowest to the fastest."""
    return value.permute(tuple(order)).contiguous().permute([order.index(dim) for dim in range(value.dim())])


def _times(value: Tensor, factor: float) -> Tensor:
    return value if math.isclose(factor, 1) else value * factor


def _as_result(space: Space, value: Tensor, dims: Dims, result: Result) -> Tensor:
    """Returns ``value``, whose dimensions are ``dims``, with the shape, the type and the layout of ``result``."""
    value = space.arranged(space.spread(value, dims), result.dims).to(result.dtype)
    return _in_order(value, result.order)
