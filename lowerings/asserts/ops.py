"""Defines our assert op, and puts it in the place of ATen's in the post-grad graph."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext.codegen.asserts.text import inert
from inductor_ext.lowerings.asserts import conditions, liveness, rounding, routes
from inductor_ext.lowerings.common.family import Call, Family, Probe, Stage, define_op
from inductor_ext.lowerings.common.graph_edits import erase_unused

aten = torch.ops.aten


def _eager(values: Sequence[Tensor], expected: Sequence[bool], text: str) -> None:
    holds = all(each.all() if wanted else not each.any() for each, wanted in zip(values, expected))
    if not (holds if expected else values[0]):
        raise RuntimeError(unquote(text))


# The assert holds if each element of ``values[i]`` has the truth value ``expected[i]``. If ``expected`` is empty,
# ``values`` is one condition that eager has to check.
device_assert = define_op(
    "device_assert(Tensor[] values, bool[] expected, str text) -> ()",
    eager=_eager,
    fake=lambda *args: None,
    lowering=routes.lower,
    why_aten=routes.why_aten,
)
fx.node.has_side_effect(device_assert)


def _recognise(node: fx.Node) -> Call | None:
    if node.target is not aten._assert_async.msg:
        return None
    condition, message = liveness.condition_and_message(node)
    value = condition.meta["val"]
    is_plain = not value.is_complex() and not value.is_meta and guard_or_false(value.numel() == 1)
    return Call(device_assert, ([condition], [True] * is_plain, inert(message)))


def _take_conditions_apart(graph: fx.Graph) -> None:
    asserts: Any = graph.find_nodes(op="call_function", target=device_assert)
    for node in asserts:
        (condition,), expected, text = node.args
        if expected:
            values, expected = zip(*conditions.elementwise(condition, True))
            node.args = list(values), list(expected), text
            erase_unused([condition])
    rounding.round_operands([value for node in asserts if node.args[1] for value in node.args[0]])
    liveness.keep_from_eager(graph, (*FAMILY.ops, *FAMILY.helper_ops))


def _settle_joint_graph(joint: fx.Graph) -> None:
    rounding.restore_casts(joint)
    liveness.pin_to_own_half(joint, (aten._assert_async.msg, liveness.keep_alive))


def _checked_exp(x: Tensor) -> Tensor:
    torch._assert_async(x.isfinite().all(), "x is not finite")
    return x.exp()


FAMILY = Family(
    ops=[device_assert],
    probes={"assert": Probe(device_assert, _checked_exp, [(2, 4, 40)])},
    helper_ops=[liveness.keep_alive, conditions.nan_unless_finite, rounding.round_as_stored],
    prepare=liveness.prepare,
    decompositions={aten._assert_async.default: lambda x: aten._assert_async.msg(x, liveness.DEFAULT_MESSAGE)},
    recognisers={Stage.POST_GRAD: [_recognise]},
    passes={
        Stage.EARLY_JOINT: rounding.hide_casts,
        Stage.JOINT: _settle_joint_graph,
        Stage.POST_GRAD: _take_conditions_apart,
    },
)
