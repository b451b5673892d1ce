"""How an op family claims ATen ops, and the ops of our own that it turns them into."""

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from inductor_ext import _decisions
from inductor_ext._blame import blaming

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# What a decomposition returns for stock's to run. ``NotImplemented`` keeps ATen's op as it is.
LEAVE_TO_STOCK = object()

_library = torch.library.Library("inductor_ext", "DEF")


class Stage(enum.Enum):
    """A point in the pipeline, named by the Inductor setting that hooks it."""

    EARLY_JOINT = "joint_custom_pre_pass"  # before any of stock's patterns
    JOINT = "joint_custom_post_pass"  # after stock's attention patterns, before the backward is split off
    POST_GRAD = "post_grad_custom_post_pass"


class Call(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    # Changes the graph, where it is not enough to give the recognised node this op and these arguments.
    rewrite: Callable[[], None] | None = None


@dataclass(frozen=True)
class Family:
    # Its own ops, for the reports and the check of coverage.
    ops: Sequence[OpOverload]
    # Its further ops, which only serve those and need no probe.
    helper_ops: Sequence[OpOverload] = ()
    # Amends Dynamo's graph, on which the caches are then keyed.
    prepare: Callable[[fx.GraphModule], None] | None = None
    # Replace ATen ops while the graph is traced, ahead of stock's decompositions.
    decompositions: Mapping[OpOverload, Callable[..., Any]] = field(default_factory=dict)
    # Which calls of those ops are the family's at all. The others are stock's, and are not logged.
    claims: Callable[..., bool] = lambda *args: True
    # Give the call of ours that computes a node, if there is one.
    recognisers: Mapping[Stage, Sequence[Callable[[fx.Node], Call | None]]] = field(default_factory=dict)
    # Amend the whole graph, after the recognisers.
    passes: Mapping[Stage, Callable[[fx.Graph], None]] = field(default_factory=dict)


def define_op(
    schema: str,
    *,
    eager: Callable[..., Any],
    fake: Callable[..., Any],
    lowering: Callable[..., Any],
    why_aten: Callable[..., str | None],
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    """Defines an op in our namespace. Only our passes emit it, so stock never meets its lowering.

    ``why_aten`` gets the example arguments. When it gives a reason, the compiled code calls ``eager``.
    """
    name = _library.define(schema, tags=tuple(tags))
    _library.impl(name, eager, "CompositeExplicitAutograd")
    op = getattr(torch.ops.inductor_ext, name).default
    torch.library.register_fake(op, fake, lib=_library)

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        if reason := why_aten(*fx.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])):
            if V.aot_compilation:
                raise ValueError(
                    f"{name} cannot go into a package that runs without inductor-ext: {reason}."
                    " ext.disable gives its family to stock"
                )
            decide("ATen", reason)
            return fallback_handler(op, add_to_fallback_set=False)(*args)
        with blaming(op, V.graph.current_node.stack_trace):
            return lowering(*tree_map_only(ir.TensorBox, _with_sympy_sizes, args))

    return op


def _with_sympy_sizes(x: ir.TensorBox) -> ir.TensorBox:
    """Some of stock's lowerings give sizes as Python ints, and ours rely on sympy's methods and exact division."""
    if all(isinstance(size, sympy.Expr) for size in x.get_size()):
        return x
    return ir.TensorBox(ir.View(data=x.data, size=list(map(sympy.sympify, x.get_size())), reindex=list))


def call_beside(node: fx.Node, op: Callable[..., Any], *args: Any) -> fx.Node:
    """A new node with the source line of ``node``. It comes just after ``node`` if it reads it, and else before."""
    with node.graph.inserting_after(node) if any(each is node for each in args) else node.graph.inserting_before(node):
        call = node.graph.call_function(op, args)
    call.meta |= {key: node.meta[key] for key in ("stack_trace", "original_aten", "custom") if key in node.meta}
    values = fx.map_arg(args, lambda each: each.meta["val"])
    with detect_fake_mode(values) or contextlib.nullcontext(), enable_python_dispatcher():
        call.meta["val"] = op(*values)
    return call


def pass_through(node: fx.Node, op: Callable[..., Any], *args: Any) -> fx.Node:
    """Makes every user of ``node`` read ``op(node, *args)`` in its place, and returns that new node."""
    users = list(node.users)
    call = call_beside(node, op, node, *args)
    for user in users:
        user.replace_input_with(node, call)
    return call


def decide(choice: str, reason: str) -> None:
    """Logs what the op that is being lowered becomes."""
    _decisions.record_node(V.graph.current_node, choice, reason)


def erase_unused(nodes: Sequence[fx.Node]) -> None:
    """Erases those of ``nodes`` that nothing uses, and whatever only they used."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node.users and not node._erased and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)
