"""Keeps a whole-tensor ``argmax`` or ``argmin`` right when it consumes an op of ours.

Over a fused expression Inductor counts such an index in the order of its loops, which follow the strides. With
channels last, that is not the logical order. A flat view leaves it just one loop.
"""

from collections.abc import Collection

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.lowering import lowerings, view
from torch._ops import OpOverload

from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.family import Call, decide, define_op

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


def after(ops: Collection[OpOverload], node: fx.Node) -> Call | None:
    """Matches an arg reduction over all dimensions into which the result of one of ``ops`` can be inlined."""
    if node.target not in _OPS.values():
        return None
    given = {"dim": None, "keepdim": False, **dict(zip(("x", "dim", "keepdim"), node.args)), **node.kwargs}
    if given["dim"] is not None:
        return None
    pending, seen = node.all_input_nodes, set()
    while pending:
        source = pending.pop()
        if source.target in ops:
            return Call(flat_arg_reduce, (given["x"], node.target is _OPS[True], given["keepdim"]))
        if source not in seen and (neighbours.is_view(source) or neighbours.is_pointwise(source)):
            seen.add(source)
            pending += source.all_input_nodes
    return None
