"""The checks that we add to a program ourselves. Each fails if a tensor of *offenders* has a nonzero element.

Plain ATen ops compute the offenders, so the partitioner and the scheduler see them as any other pointwise code. Nothing
that follows a failure can fault, so one report serves all the checks of a graph.
"""

from collections.abc import Sequence
from typing import Any

import sympy
from torch import Tensor, fx
from torch._inductor import ir
from torch._ops import OpOverload

from inductor_ext.codegen.asserts.text import Message, inert
from inductor_ext.lowerings.asserts import liveness
from inductor_ext.lowerings.asserts.cases import Offenders
from inductor_ext.lowerings.asserts.routes import ROUTES
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.graph_edits import call_beside


def _eager(offenders: Tensor, texts: Sequence[str], sizes: Sequence[int]) -> Tensor:
    if (found := offenders[offenders != 0]).numel():
        template = Message.decoded(texts, sizes, offenders.is_floating_point()).template("%d")
        raise RuntimeError(template % (found[0].item(),)[: len(texts) - 1])
    return liveness.nothing([offenders])


def _lower(offenders: ir.TensorBox, texts: Sequence[str], sizes: Sequence[sympy.Expr]) -> None:
    message = Message.decoded(texts, sizes, offenders.get_dtype().is_floating_point)
    ROUTES.lower(Offenders([offenders], [False], message))


def _define(name: str) -> OpOverload:
    """The message shows an offender after the first of ``texts``, and then the ``sizes`` between the others."""
    op = define_op(
        f"{name}(Tensor offenders, str[] texts, SymInt[] sizes) -> Tensor",
        eager=_eager,
        fake=lambda offenders, texts, sizes: liveness.nothing([offenders]),
        lowering=_lower,
    )
    fx.node.has_side_effect(op)
    return op


check_range = _define("check_range")
check_result = _define("check_result")


def add_check(op: OpOverload, offenders: fx.Node, texts: Sequence[str], sizes: Sequence[Any] = ()) -> None:
    check = call_beside(offenders, op, offenders, list(map(inert, texts)), list(sizes))
    check.meta["partitioner_tag"] = offenders.meta.get("partitioner_tag")
