"""Adds nodes to an FX graph, and removes them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

# A new node takes these tags from the one that it stands for, to stay in its pass and to obey activation checkpointing.
PARTITIONER_TAGS = ("partitioner_tag", "recompute", "ac_graph_id")


def call_beside(node: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call with the source line of ``node``. It goes just after ``node`` if it reads it, and else before."""
    with node.graph.inserting_after(node) if any(each is node for each in args) else node.graph.inserting_before(node):
        call = node.graph.call_function(op, args, kwargs)
    call.meta |= {key: node.meta[key] for key in ("stack_trace", "original_aten", "custom") if key in node.meta}
    values = fx.map_arg(args, lambda each: each.meta["val"])
    with detect_fake_mode([values, node.meta.get("val")]) or contextlib.nullcontext(), enable_python_dispatcher():
        call.meta["val"] = op(*values, **kwargs)
    return call


def call_in_same_pass(node: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Works like ``call_beside``, and makes the partitioner treat the new call as it treats ``node``."""
    call = call_beside(node, op, *args, **kwargs)
    call.meta |= {key: node.meta[key] for key in PARTITIONER_TAGS if key in node.meta}
    return call


def replace(old: fx.Node, new: fx.Node) -> None:
    """Makes the users of ``old`` read ``new``, and erases ``old`` with whatever only it used."""
    old.replace_all_uses_with(new)
    erase_unused([old])


def pass_through(node: fx.Node, op: Callable[..., Any], *args: Any) -> fx.Node:
    """Makes every user of ``node`` read ``op(node, *args)`` in its place, and returns that new node."""
    users = list(node.users)
    call = call_beside(node, op, node, *args)
    for user in users:
        user.replace_input_with(node, call)
    return call


def erase_unused(nodes: Sequence[fx.Node]) -> None:
    """Erases those of ``nodes`` that nothing uses, and whatever only they used."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node.users and not node._erased and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)
