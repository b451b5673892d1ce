"""The log of what became of each op, and why."""

import logging

import torch
from torch import fx

log = logging.getLogger("inductor_ext")


def record(op: object, operand: torch.Tensor, choice: str, reason: str) -> None:
    dtype = str(operand.dtype).removeprefix("torch.")
    log.info("%s on %s%s (%s) -> %s: %s", op, dtype, list(operand.shape), operand.device, choice, reason)


def record_node(node: fx.Node, choice: str, reason: str) -> None:
    record(node.target, node.all_input_nodes[0].meta["val"], choice, reason)


def record_kernel(name: str, device: torch.device, choice: str, reason: str) -> None:
    log.info("%s (%s) -> %s: %s", name, device, choice, reason)
