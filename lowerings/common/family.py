"""How a family takes over ATen ops, and how it defines the ops of our own that replace them."""

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from inductor_ext._core.blame import blaming
from inductor_ext._core.decisions import Choice
from inductor_ext.lowerings.common.routes import decide

# A decomposition returns this to let stock's decomposition run. ``NotImplemented`` would keep ATen's op as it is.
LEAVE_TO_STOCK = object()

_library = torch.library.Library("inductor_ext", "DEF")


class Stage(enum.Enum):
    """A point in the pipeline at which a family can change the graph. Its value is Inductor's setting for it."""

    EARLY_JOINT = "joint_custom_pre_pass"  # This stage comes before any of stock's patterns.
    JOINT = "joint_custom_post_pass"  # This one follows them, and comes before the backward is split off.
    EARLY_POST_GRAD = "post_grad_custom_pre_pass"  # The forward and the backward are now graphs of their own.
    POST_GRAD = "post_grad_custom_post_pass"  # This one follows stock's patterns for those graphs.


class TraceAgain(NamedTuple):
    """A decomposition returns this to have ATen's op traced with other operands. An error from that is not ours."""

    trace: Callable[[], Any]


class Call(NamedTuple):
    """The call of our op that a recogniser wants in place of a node."""

    op: OpOverload
    args: tuple[Any, ...]
    # This function changes the graph, if it is not enough to give the node this op and these arguments.
    rewrite: Callable[[], None] | None = None


class Probe(NamedTuple):
    """A small use of one op. ``doctor`` and the tests compile it for each target, and the fuzzer can vary it."""

    op: OpOverload  # This is the op of ours that ``fn`` must reach.
    fn: Callable[..., Any]
    shapes: Sequence[Sequence[int]]  # These are the shapes of its arguments, which are all floating-point tensors.


@dataclass(frozen=True)
class Family:
    """All that the backend knows of a group of ops which ``ext.disable`` switches off together."""

    # The ops that the family defines. Each of them needs a probe.
    ops: Sequence[OpOverload]
    # The probes, under the names that ``doctor`` shows.
    probes: Mapping[str, Probe]
    # Further ops that only serve the others, and need no probe.
    helper_ops: Sequence[OpOverload] = ()
    # Changes Dynamo's graph, before the caches are keyed on it.
    prepare: Callable[[fx.GraphModule], None] | None = None
    # Tells which nodes of Dynamo's graph may get their source line into a message later. The caches' keys hold those.
    shows_line: Callable[[fx.Node], bool] = lambda node: False
    # Takes over ops that torch decomposes above autograd. It is told whether the family is disabled, and its result is
    # in force for the whole compile.
    intercept: Callable[[bool], AbstractContextManager[None]] | None = None
    # Each of these replaces an ATen op while the graph is traced, ahead of stock's decomposition of that op.
    decompositions: Mapping[OpOverload, Callable[..., Any]] = field(default_factory=dict)
    # Tells which calls of those ATen ops belong to the family. Stock gets the other calls, and they are not logged.
    claims: Callable[..., bool] = lambda *args: True
    # Each of these is shown every node at its stage, and returns the call of ours that computes the node, or None.
    recognisers: Mapping[Stage, Sequence[Callable[[fx.Node], Call | None]]] = field(default_factory=dict)
    # Each of these changes the whole graph, after the recognisers of its stage have run.
    passes: Mapping[Stage, Callable[[fx.Graph], None]] = field(default_factory=dict)


def define_op(
    schema: str,
    *,
    eager: Callable[..., Any],
    fake: Callable[..., Any],
    lowering: Callable[..., Any],
    why_aten: Callable[..., str | None] = lambda *args: None,
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    """Defines an op in our namespace. Only our passes emit it, so a stock compile never meets its lowering.

    ``eager`` computes the op with ATen, and ``fake`` gives the shapes and strides of its results. ``why_aten`` gets the
    example arguments. If it returns a reason, the compiled code calls ``eager``, and ``lowering`` is not used.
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
            decide(Choice.ATEN, reason)
            return fallback_handler(op, add_to_fallback_set=False)(*args)
        with blaming(op, V.graph.current_node.stack_trace):
            return lowering(*tree_map_only(ir.TensorBox, _with_sympy_sizes, args))

    return op


def _with_sympy_sizes(x: ir.TensorBox) -> ir.TensorBox:
    """Converts the sizes of ``x`` to sympy. Some of stock's lowerings give Python ints, which divide inexactly."""
    if all(isinstance(size, sympy.Expr) for size in x.get_size()):
        return x
    return ir.TensorBox(ir.View(data=x.data, size=list(map(sympy.sympify, x.get_size())), reindex=list))
