"""Records what became of each op, and why, in the log and for the reports."""

import contextlib
import enum
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_leaves

from inductor_ext._core.families import family_of

log = logging.getLogger("inductor_ext")


class Choice(str, enum.Enum):
    """Who computes an op. The values appear in logs and in saved reports, so they must never change."""

    TILE_KERNEL = "Triton tile kernel"
    CPP_LOOP = "C++ loop"
    INDUCTOR_IR = "Inductor IR"
    SYCL = "SYCL"
    ATEN = "ATen"
    STOCK = "stock"


FAMILY_IS_DISABLED = "its family is disabled"


class Decision(NamedTuple):
    op: object
    family: str | None
    operand: str
    choice: Choice
    reason: str
    stack_trace: str
    node: fx.Node | None  # It is None while the graph is still being traced.


_collected: ContextVar[list[Decision] | None] = ContextVar("inductor_ext decisions", default=None)


@contextlib.contextmanager
def collecting_decisions() -> Iterator[list[Decision]]:
    """Collects the decisions on ops that this thread makes inside the block."""
    decisions: list[Decision] = []
    outer = _collected.set(decisions)
    try:
        yield decisions
    finally:
        _collected.reset(outer)


def record(op: object, operand: torch.Tensor, choice: Choice, reason: str, node: fx.Node | None = None) -> None:
    described = f"{str(operand.dtype).removeprefix('torch.')}{list(operand.shape)} ({operand.device})"
    log.info("%s on %s -> %s: %s", op, described, choice.value, reason)
    if (decisions := _collected.get()) is not None:
        stack_trace = (node.meta if node else get_current_meta()).get("stack_trace") or ""
        decisions.append(Decision(op, family_of(op), described, choice, reason, stack_trace, node))


def record_node(node: fx.Node, choice: Choice, reason: str) -> None:
    """Describes the op by its first tensor operand, or by its first result if it has no such operand."""
    values = tree_leaves([each.meta.get("val") for each in (*node.all_input_nodes, node)])
    record(node.target, next(each for each in values if isinstance(each, torch.Tensor)), choice, reason, node)


def record_kernel(name: str, device: torch.device, choice: Choice, reason: str) -> None:
    log.info("%s (%s) -> %s: %s", name, device, choice.value, reason)
