"""Lowers an assert to the nodes of ``codegen/asserts``: something that sets a flag, and a report that reads it."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V

from inductor_ext._core.nodes import is_ours
from inductor_ext.codegen.asserts.nodes import FLAG_DTYPE, Check, OffenderCheck, OffenderTrap, Raise, Trap
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.asserts.cases import Assertion, Offenders
from inductor_ext.lowerings.asserts.conditions import nan_unless_finite

aten = torch.ops.aten

REPORTS_AT_ONCE = "inductor_ext_reports_at_once"  # This note on a check makes its report as urgent as an assert's.
# For each graph and device, it holds the flags and their free slots.
_shared_flags: weakref.WeakKeyDictionary[Any, dict[torch.device, tuple[ir.TensorBox, Iterator[int]]]]
_shared_flags = weakref.WeakKeyDictionary()


def with_own_flag(assertion: Assertion) -> None:
    """Reduces the condition to one element, which is the flag."""
    failed, *others = (stock.view(stock.reduce_any(each), [1]) for each in _failures(assertion))
    for other in others:
        failed = stock.logical_or(failed, other)
    flag = stock.to_dtype(failed, FLAG_DTYPE)
    flag.realize()
    if config.benchmark_fusion:  # Inductor would time a fused trap on random data, and it would fire.
        V.graph.no_fuse_buffer_names.add(flag.get_name())
    _report(assertion, flag, 0)


def with_fused_checks(assertion: Assertion) -> None:
    """Adds a check of each element, which needs no reduction, and so can fuse like any pointwise node."""
    failures, (flags, slot) = _failures(assertion), _shared_flag(assertion.target.device)
    nodes: Any = V.graph.current_node.args[0]
    for node, given, failed in zip(nodes, assertion.values, failures):
        # A Triton check adds up these zeros and NaNs as they are, which takes one instruction for each.
        is_summed = node.target is nan_unless_finite and assertion.target.sums_failures
        Check(flags, slot, failed.get_size(), (given if is_summed else failed).make_loader())
    _report(assertion, flags, slot)


def with_offender_in_flag(case: Offenders) -> None:
    (offenders,), (flags, slot) = case.values, _shared_flag(case.target.device)
    OffenderCheck(flags, slot, offenders)
    _report(case, flags, slot)


def with_trap_in_place(case: Offenders) -> None:
    OffenderTrap(case.values[0], case.message)


def _report(assertion: Assertion, flags: ir.TensorBox, slot: int) -> None:
    if assertion.host_waits:
        V.graph.disable_cudagraphs_reason = "inductor_ext waits for the outcome of an assert"
    if assertion.traps:
        Trap(flags, slot, assertion.message)
    else:
        is_urgent = not isinstance(assertion, Offenders) or REPORTS_AT_ONCE in V.graph.current_node.meta
        Raise(flags, slot, assertion.message, is_urgent)


def _failures(assertion: Assertion) -> list[ir.TensorBox]:
    """Returns a boolean tensor for each of the assert's values, which is true where an element fails."""
    failures = []
    for values, expected in zip(assertion.values, assertion.expected):
        # In explicit vector code a comparison is vectorised, and a cast to bool is not.
        compares = values.get_dtype().is_floating_point and target_of(values).has_explicit_vectors
        truth = stock.lowerings[aten.ne](values, 0) if compares else stock.to_dtype(values, torch.bool)
        failures.append(stock.logical_not(truth) if expected else truth)
    return failures


def _shared_flag(device: torch.device) -> tuple[ir.TensorBox, int]:
    """Returns the graph's flags and this assert's slot. They lie side by side, so one kernel clears them all."""
    by_device = _shared_flags.setdefault(V.graph, {})
    if device not in by_device:
        # Each op of ours with a side effect may need a slot.
        ours = [node for node in V.graph.current_node.graph.nodes if is_ours(node)]
        flags = stock.full([sum(node.is_impure() for node in ours)], 0, dtype=FLAG_DTYPE, device=device)
        flags.realize()
        # Clearing the flags in the kernel of a check would race with that check.
        V.graph.no_fuse_buffer_names.add(flags.get_name())
        by_device[device] = flags, itertools.count()
    flags, free_slots = by_device[device]
    return flags, next(free_slots)
