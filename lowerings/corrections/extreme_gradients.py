"""Keeps the half-precision gradients of ``amax``, ``amin``, ``max``, ``min``, ``median`` and the infinity norm right.

Such a gradient is shared among the elements that equal the result. Stock saves the result, which rounds it, and
computes the elements anew in float32. Then no element is equal, and the gradient is NaN. We store the elements too.
This module can go when stock rounds the elements that it computes anew.
"""

import operator

import torch
from torch import fx
from torch._inductor import ir

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.graph_edits import PARTITIONER_TAGS, pass_through
from inductor_ext.lowerings.common.graph_queries import is_backward, is_view
from inductor_ext.lowerings.common.ir_builders import realized, tensor
from inductor_ext.lowerings.common.producers import is_computed
from inductor_ext.lowerings.common.provenance import CAST, ancestors, dtype_of, is_computation, is_exact, is_fusible
from inductor_ext.lowerings.common.rounding import with_rounding

aten = torch.ops.aten

_PICKS = (aten.amax, aten.amin, aten.max, aten.min, aten.median, aten.nanmedian)


def _lower(x: ir.TensorBox) -> ir.TensorBox:
    # Readers in the same kernel take the value from a register, so storing it does not round it for them.
    return realized(tensor(with_rounding(x))) if is_computed(x) else x


# The partitioner does not know this op, and so saves its result in place of computing it again.
store_rounded = define_op(
    "store_rounded(Tensor x) -> Tensor",
    eager=torch.clone,
    fake=torch.clone,
    lowering=_lower,
    tags=(torch.Tag.pointwise,),
)


def store_compared_elements(joint: fx.Graph) -> None:
    """Finds each ``elements == pick(elements)`` in the backward pass, and stores the values that both sides share."""
    for comparison in joint.find_nodes(op="call_function", target=aten.eq.Tensor):
        if not is_backward(comparison) or len(comparison.all_input_nodes) != 2:
            continue
        first, second = map(_sources, comparison.all_input_nodes)
        if any(packet_of(node) in _PICKS for node in first.keys() ^ second.keys()):
            for node in first:
                if node in second and _may_be_unrounded(node):
                    _store(node)


def _sources(node: fx.Node) -> dict[fx.Node, None]:
    """Returns ``node`` and the tensors from which its elements are taken unchanged, as an ordered set."""
    selections = ancestors([node], through=_only_selects)
    return dict.fromkeys([node, *(operand for each in selections for operand in each.all_input_nodes)])


def _only_selects(node: fx.Node) -> bool:
    widens = node.target is CAST and dtype_of(node) in (torch.float32, torch.float64)
    # ``is_view`` also holds for one of an op's several results.
    only_views = is_view(node) and not is_computation(node)
    return widens or only_views or is_exact(node) or packet_of(node) in _PICKS


def _may_be_unrounded(node: fx.Node) -> bool:
    if dtype_of(node) not in HALF_DTYPES or node.target is store_rounded or _only_selects(node):
        return False
    is_constant = not any(map(dtype_of, node.all_input_nodes)) and node.target is not operator.getitem
    return is_computation(node) and is_fusible(node) and not is_constant


def _store(node: fx.Node) -> None:
    stored = pass_through(node, store_rounded)
    stored.meta |= {key: node.meta[key] for key in PARTITIONER_TAGS if key in node.meta}
