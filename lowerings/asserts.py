"""The assert family. ATen's op carries an assert as far as the post-grad graph, and ours from there."""

import weakref
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, fx
from torch._inductor import config, ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._settings import active_settings
from inductor_ext.codegen.asserts.nodes import FLAG_DTYPE, Check, Raise, Trap
from inductor_ext.codegen.asserts.text import inert
from inductor_ext.codegen.target import generator, has_device_asserts, uses_triton
from inductor_ext.lowerings import assert_conditions, assert_liveness, assert_rounding
from inductor_ext.lowerings.family import Call, Family, Stage, decide, define_op, erase_unused

aten = torch.ops.aten

_GENERATORS_WITH_CHECKS = ("triton", "cpp", "sycl")

_shared_flags: weakref.WeakKeyDictionary[Any, dict[torch.device, ir.TensorBox]] = weakref.WeakKeyDictionary()


def _lower(values: Sequence[ir.TensorBox], expected: Sequence[bool], text: str) -> None:
    device = values[0].get_device_or_error()
    failures = [_failures(each, wanted) for each, wanted in zip(values, expected)]
    nodes: Any = V.graph.current_node.args[0]
    # A combo kernel takes its metadata from the config, and would be built without device asserts.
    can_trap = has_device_asserts(device) and (config.assert_indirect_indexing or not config.combo_kernels)
    # The C++ wrapper tries every kernel on random data while it compiles, and a trap would fire.
    can_trap = can_trap and not config.triton.autotune_at_compile_time
    traps = can_trap and active_settings.get().asserts == "trap"
    waits = not traps and device.type != "cpu"
    is_single = all(each.get_numel() == 1 for each in failures)
    if generator(device) not in _GENERATORS_WITH_CHECKS or (is_single and not waits):
        flags, slot, how = _own_flag(failures), 0, "its condition is its flag"
    else:
        flags, slot, how = *_shared_flag(device), "any kernel that reads its operands can check them"
        for node, given, failed in zip(nodes, values, failures):
            # Triton adds these up as they are, at one instruction each.
            is_summed = node.target is assert_conditions.nan_unless_finite and uses_triton(device)
            Check(flags, slot, failed.get_size(), (given if is_summed else failed).make_loader())
    if waits:
        V.graph.disable_cudagraphs_reason = "inductor_ext waits for the outcome of an assert"
    # A NUL would end the message in C.
    (Trap if traps else Raise)(flags, slot, unquote(text).replace("\0", "\\0"))
    decide("Inductor IR", f"{how}; a failure is {'a device assert' if traps else 'an exception'}")


def _failures(values: ir.TensorBox, expected: bool) -> ir.TensorBox:
    # In C++ a comparison is vectorised, and a cast to bool is not.
    compares = values.get_dtype().is_floating_point and generator(values.get_device_or_error()) == "cpp"
    truth = stock.lowerings[aten.ne](values, 0) if compares else stock.to_dtype(values, torch.bool)
    return stock.logical_not(truth) if expected else truth


def _own_flag(failures: Sequence[ir.TensorBox]) -> ir.TensorBox:
    failed, *others = (stock.view(stock.reduce_any(each), [1]) for each in failures)
    for other in others:
        failed = stock.logical_or(failed, other)
    flag = stock.to_dtype(failed, FLAG_DTYPE)
    flag.realize()
    if config.benchmark_fusion:
        V.graph.no_fuse_buffer_names.add(flag.get_name())  # timed on random data, a fused trap would fire
    return flag


def _shared_flag(device: torch.device) -> tuple[ir.TensorBox, int]:
    """A graph's flags lie side by side, so that one kernel clears them and one read fetches them."""
    node = V.graph.current_node
    asserts = list(node.graph.find_nodes(op="call_function", target=device_assert))
    by_device = _shared_flags.setdefault(V.graph, {})
    if device not in by_device:
        by_device[device] = stock.full([len(asserts)], 0, dtype=FLAG_DTYPE, device=device)
        by_device[device].realize()
        V.graph.no_fuse_buffer_names.add(by_device[device].get_name())  # clearing would race with a check
    return by_device[device], asserts.index(node)


def _eager(values: Sequence[Tensor], expected: Sequence[bool], text: str) -> None:
    holds = all(each.all() if wanted else not each.any() for each, wanted in zip(values, expected))
    if not (holds if expected else values[0]):
        raise RuntimeError(unquote(text))


def _why_aten(values: Sequence[Tensor], expected: Sequence[bool], text: str) -> str | None:
    if values[0].is_meta:
        return "a meta tensor has no value to check"
    return None if expected else "the condition is complex, or is not known to have exactly one element"


# Holds if each element of ``values[i]`` has the truth value ``expected[i]``. With no ``expected``, ``values`` is one
# condition that is left to eager.
device_assert = define_op(
    "device_assert(Tensor[] values, bool[] expected, str text) -> ()",
    eager=_eager,
    fake=lambda *args: None,
    lowering=_lower,
    why_aten=_why_aten,
)
fx.node.has_side_effect(device_assert)


def _recognise(node: fx.Node) -> Call | None:
    if node.target is not aten._assert_async.msg:
        return None
    condition, message = assert_liveness.condition_and_message(node)
    value = condition.meta["val"]
    is_plain = not value.is_complex() and not value.is_meta and guard_or_false(value.numel() == 1)
    return Call(device_assert, ([condition], [True] * is_plain, inert(message)))


def _take_conditions_apart(graph: fx.Graph) -> None:
    asserts: Any = graph.find_nodes(op="call_function", target=device_assert)
    for node in asserts:
        (condition,), expected, text = node.args
        if expected:
            values, expected = zip(*assert_conditions.elementwise(condition, True))
            node.args = list(values), list(expected), text
            erase_unused([condition])
    assert_rounding.round_operands([value for node in asserts if node.args[1] for value in node.args[0]])
    if config.fallback_by_default:
        # That option runs each op in eager unless it has this mark. Ours must keep their order and their way to fail.
        for node in (each for each in graph.nodes if each.target in (*FAMILY.ops, *FAMILY.helper_ops)):
            node.meta["custom"] = {"compile_with_inductor": {}, **node.meta.get("custom", {})}


def _settle_joint_graph(joint: fx.Graph) -> None:
    assert_rounding.restore_casts(joint)
    assert_liveness.pin_to_own_half(joint)


FAMILY = Family(
    ops=[device_assert],
    helper_ops=[assert_liveness.keep_alive, assert_conditions.nan_unless_finite, assert_rounding.round_as_stored],
    prepare=assert_liveness.prepare,
    decompositions={aten._assert_async.default: lambda x: aten._assert_async.msg(x, assert_liveness.DEFAULT_MESSAGE)},
    recognisers={Stage.POST_GRAD: [_recognise]},
    passes={
        Stage.EARLY_JOINT: assert_rounding.hide_casts,
        Stage.JOINT: _settle_joint_graph,
        Stage.POST_GRAD: _take_conditions_apart,
    },
)
