"""Finds the ops of a compiled function that no family of ours has looked at, and says who computes them."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from inductor_ext._core.compat.watching import GeneratedGraph
from inductor_ext._core.decisions import Choice, Decision
from inductor_ext._core.families import family_of
from inductor_ext._trace.families import family_of_name
from inductor_ext.lowerings.common.graph_queries import is_view

_LIBRARY_REASONS = {
    r"mm$|linear": "matrix products are the vendor library's",
    r"conv": "we take only depthwise convolutions and some conv1d",
    r"attention": "SDPA is a fused kernel already",
    r"": "Inductor generates no kernel for it, so it calls eager's",
}
_STOCK_REASON = "no family of ours covers them"


@dataclass(frozen=True)
class LeftOp:
    op: str
    calls: int  # For stock, this counts the generated kernels that hold the op.
    by: str  # It is "library" or "stock".
    reason: str


def left_ops(graphs: Sequence[GeneratedGraph], decisions: Sequence[Decision]) -> list[LeftOp]:
    """Returns the calls of libraries, and then the ops in stock's kernels that hold nothing of ours.

    Last come the ops that the SYCL or the Vulkan target left to stock's generator, with that target's reason.
    """
    decided = {each.node for each in decisions}
    declined = {each.family for each in decisions if each.choice is Choice.STOCK and each.family}
    calls = [_short(node.target) for graph in graphs for node in graph.library_calls if node not in decided]
    ours = lowered_nodes(decisions)
    refusals = {node: reason for graph in graphs for node, reason in graph.refusals.items()}
    stocks = [group for graph in graphs for group in graph.groups if not group.kernel.startswith("vulkan_")]
    groups = [group for group in stocks if ours.isdisjoint(group.nodes) and refusals.keys().isdisjoint(group.nodes)]
    generated = [name for group in groups for name in names_of(group.nodes)]
    refused = [
        (name, reason)
        for group in stocks
        for reason in dict.fromkeys(filter(None, map(refusals.get, group.nodes)))
        for name in names_of([node for node in group.nodes if refusals.get(node) == reason])
    ]
    # Two kinds of op have a row already: one that its family declined, and a library's op whose bias stock adds.
    uncovered = [name for name in generated if name not in calls and family_of_name(f"aten::{name}") not in declined]
    return [
        *(LeftOp(name, count, "library", _why_library(name)) for name, count in _tally(calls)),
        *(LeftOp(name, count, "stock", _STOCK_REASON) for name, count in _tally(uncovered)),
        *(LeftOp(name, count, "stock", reason) for (name, reason), count in collections.Counter(refused).items()),
    ]


def lowered_nodes(decisions: Sequence[Decision]) -> set[fx.Node]:
    """Returns the graph nodes that a family of ours took, and did not give back to stock."""
    return {each.node for each in decisions if each.node and each.choice is not Choice.STOCK}


def names_of(nodes: Sequence[fx.Node]) -> list[str]:
    """Returns the names of the nodes that compute something, once each and in the order of the graph."""
    computing = [node for node in nodes if isinstance(node.target, torch._ops.OperatorBase) and not is_view(node)]
    return list(dict.fromkeys(map(_name, sorted(computing))))


def _name(node: Any) -> str:
    """Returns the name by which the user knows the op, such as ``silu`` and not the ops that it decomposes into."""
    return _short(node.target if family_of(node.target) else node.meta.get("original_aten") or node.target)


def _short(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op)).rpartition(".")[2]


def _tally(names: Sequence[str]) -> list[tuple[str, int]]:
    return collections.Counter(names).most_common()


def _why_library(name: str) -> str:
    return next(reason for pattern, reason in _LIBRARY_REASONS.items() if re.search(pattern, name))
