"""Records what became of each op, and why, in the log, in torch's structured trace, and for the reports."""

import contextlib
import enum
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import fx
from torch._logging import trace_structured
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
    VULKAN = "Vulkan"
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
_traced: ContextVar[list[str] | None] = ContextVar("inductor_ext lines for the structured trace", default=None)


@contextlib.contextmanager
def collecting_decisions() -> Iterator[list[Decision]]:
    """Collects the decisions on ops that this thread makes inside the block."""
    decisions: list[Decision] = []
    outer = _collected.set(decisions)
    try:
        yield decisions
    finally:
        _collected.reset(outer)


@contextlib.contextmanager
def tracing_decisions() -> Iterator[None]:
    """Writes the decisions that this thread makes inside the block as one artifact of ``TORCH_TRACE``'s file."""
    lines: list[str] = []
    outer = _traced.set(lines)
    try:
        yield
    finally:
        _traced.reset(outer)
        if lines:
            artifact = {"name": "inductor_ext_decisions", "encoding": "string"}
            trace_structured("artifact", lambda: artifact, payload_fn=lambda: "\n".join(lines))


def record(op: object, operand: torch.Tensor, choice: Choice, reason: str, node: fx.Node | None = None) -> None:
    described = f"{str(operand.dtype).removeprefix('torch.')}{list(operand.shape)} ({operand.device})"
    _announce(f"{op} on {described}", choice, reason)
    if (decisions := _collected.get()) is not None:
        stack_trace = (node.meta if node else get_current_meta()).get("stack_trace") or ""
        decisions.append(Decision(op, family_of(op), described, choice, reason, stack_trace, node))


def record_node(node: fx.Node, choice: Choice, reason: str) -> None:
    """Describes the op by its first tensor operand, or by its first result if it has no such operand.

    An op that takes a list of tensors, as attention does, is described by its result. The list may start with a mask.
    """
    takes_a_list = node.args and isinstance(node.args[0], (list, tuple))
    candidates = (node, *node.all_input_nodes) if takes_a_list else (*node.all_input_nodes, node)
    values = tree_leaves([each.meta.get("val") for each in candidates])
    record(node.target, next(each for each in values if isinstance(each, torch.Tensor)), choice, reason, node)


def record_kernel(name: str, device: torch.device, choice: Choice, reason: str) -> None:
    _announce(f"{name} ({device})", choice, reason)


def _announce(subject: str, choice: Choice, reason: str) -> None:
    line = f"{subject} -> {choice.value}: {reason}"
    log.info("%s", line)
    if (lines := _traced.get()) is not None:
        lines.append(line)
