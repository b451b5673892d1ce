"""Keeps a whole-tensor ``argmax`` or ``argmin`` right after an op of ours, and in SYCL.

Over a fused expression Inductor counts such an index in the order of its loops, which follow the strides. With
channels last, that is not the logical order. A flat view leaves it just one loop.
"""

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.lowering import lowerings, view

from inductor_ext.lowerings.family import decide, define_op

aten = torch.ops.aten

_OPS = {True: aten.argmax.default, False: aten.argmin.default}


def _eager(x: Tensor, largest: bool, keepdim: bool) -> Tensor:
    return _OPS[largest](x, None, keepdim)


def _lower(x: ir.TensorBox, largest: bool, keepdim: bool) -> ir.TensorBox:
    decide("Inductor IR", "over a flat view the index does not depend on the layout")
    return view(lowerings[_OPS[largest]](view(x, [-1]), 0), [1] * len(x.get_size()) * keepdim)


flat_arg_reduce = define_op(
    "flat_arg_reduce(Tensor x, bool largest, bool keepdim) -> Tensor",
    eager=_eager,
    fake=_eager,
    lowering=_lower,
    why_aten=lambda *args: None,
)


def flatten(graph: fx.Graph, everywhere: bool) -> None:
    """Unless ``everywhere``, only those that depend on an op of ours, which can set the order of any later loop."""
    affected: set[fx.Node] = set()
    for node in graph.nodes:
        is_ours = getattr(node.target, "namespace", None) == flat_arg_reduce.namespace
        if everywhere or is_ours or not affected.isdisjoint(node.all_input_nodes):
            affected.add(node)
        if node in affected and node.target in _OPS.values():
            given = {"dim": None, "keepdim": False, **dict(zip(("self", "dim", "keepdim"), node.args)), **node.kwargs}
            if given["dim"] is None:
                node.args, node.kwargs = (given["self"], node.target is _OPS[True], given["keepdim"]), {}
                node.target = flat_arg_reduce
