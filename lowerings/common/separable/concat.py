"""Lets a tile kernel write its result straight into a ``cat``.

On a GPU, stock turns most ``cat``s into one pointwise kernel, which would read our stored result again. As a buffer
that its parts fill, a ``cat`` gets a copy of each part, and that copy fuses with the tile kernel.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._inductor import ir
from torch._ops import OpOverload

from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.family import Call, define_op
from inductor_ext.lowerings.common.graph_queries import is_pointwise, is_view, readers
from inductor_ext.lowerings.common.provenance import ancestors

cat_in_place = define_op(
    "cat_in_place(Tensor[] parts, int dim) -> Tensor",
    eager=torch.cat,
    fake=torch.cat,
    lowering=lambda parts, dim: ir.TensorBox(ir.ConcatKernel.create(parts, dim)),
)


def recognise(ours: Collection[OpOverload], node: fx.Node) -> Call | None:
    """A ``cat`` that only pointwise ops read stays stock's, since it then needs no buffer at all."""
    if node.target is not torch.ops.aten.cat.default or all(map(is_pointwise, readers(node))):
        return None
    parts: Any = node.args[0]
    dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    result = node.meta["val"]
    kinds = {(each.meta["val"].dtype, each.meta["val"].dim(), each.meta["val"].device) for each in parts}
    if kinds != {(result.dtype, result.dim(), result.device)} or not target_of(result.device).has_tile_kernels:
        return None
    fused = ancestors(parts, through=lambda each: is_pointwise(each) or is_view(each))
    producers = [*parts, *(operand for each in fused for operand in each.all_input_nodes)]
    return Call(cat_in_place, (parts, dim % result.dim())) if any(each.target in ours for each in producers) else None
