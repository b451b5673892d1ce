"""Defines our softmax op, and finds it in the joint graph.

Stock's attention patterns match ``_safe_softmax`` only in its decomposed form. So we let it decompose, and put back
together what those patterns did not take.
"""

from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.lowerings.common.family import Call, Family, Probe, Stage, define_op
from inductor_ext.lowerings.softmax import routes

aten = torch.ops.aten


def _eager(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._safe_softmax(x, dim, dtype)


safe_softmax = define_op(
    "safe_softmax(Tensor x, int dim, ScalarType dtype) -> Tensor",
    eager=_eager,
    fake=_eager,
    lowering=routes.lower,
    why_aten=routes.why_aten,
)


def _operand(node: Any, op: Any) -> Any:
    return node.args[0] if isinstance(node, fx.Node) and node.target is op else None


def decomposed_safe_softmax(node: fx.Node) -> Call | None:
    """Matches ``where(all(x == -inf, dim), 0, softmax(x, dim))``, in which ``all`` has become ``not any not``."""
    # FX keeps a copy of the overload, which compares unequal to the original.
    if getattr(node.meta.get("original_aten"), "overloadpacket", None) is not aten._safe_softmax:
        return None
    any_live = _operand(_operand(node, aten.where.self), aten.logical_not.default)
    is_masked = _operand(_operand(any_live, aten.any.dim), aten.logical_not.default)
    if (x := _operand(is_masked, aten.eq.Scalar)) is None:
        return None
    return Call(safe_softmax, (x, any_live.args[1], node.meta["val"].dtype))


FAMILY = Family(
    ops=[safe_softmax],
    probes={"safe softmax": Probe(safe_softmax, lambda x: aten._safe_softmax(x, -1), [(2, 4, 40)])},
    recognisers={Stage.JOINT: [decomposed_safe_softmax]},
)
