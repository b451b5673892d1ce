"""Keeps a whole-tensor ``argmax`` or ``argmin`` right.

Over a fused expression, Inductor counts such an index in the order of its loops, which follow the strides. For a
permuted tensor that is not the logical order. We give it a flat view, which leaves it only one loop. This module can go
when stock counts in the logical order.
"""

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.lowering import lowerings, view

from inductor_ext._core.decisions import Choice
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.routes import decide

aten = torch.ops.aten

_OPS = {True: aten.argmax.default, False: aten.argmin.default}


def _eager(x: Tensor, largest: bool, keepdim: bool) -> Tensor:
    return _OPS[largest](x, None, keepdim)


def _lower(x: ir.TensorBox, largest: bool, keepdim: bool) -> ir.TensorBox:
    decide(Choice.INDUCTOR_IR, "it reads a flat view, so that the index does not depend on the layout")
    return view(lowerings[_OPS[largest]](view(x, [-1]), 0), [1] * len(x.get_size()) * keepdim)


flat_arg_reduce = define_op(
    "flat_arg_reduce(Tensor x, bool largest, bool keepdim) -> Tensor",
    eager=_eager,
    fake=_eager,
    lowering=_lower,
)


def flatten(graph: fx.Graph) -> None:
    for largest, op in _OPS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            given = {"dim": None, "keepdim": False, **dict(zip(("self", "dim", "keepdim"), node.args)), **node.kwargs}
            if given["dim"] is None:
                node.target, node.args, node.kwargs = flat_arg_reduce, (given["self"], largest, given["keepdim"]), {}
