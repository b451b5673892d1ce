"""Marks each operand that eager checks, while the graph is traced. Only then is the user's own op still known."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config, ir
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_map_only

from inductor_ext._core.blame import users_place
from inductor_ext._core.decisions import Choice
from inductor_ext._core.nodes import example_of, graph_modules
from inductor_ext.codegen.asserts.text import inert
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, TraceAgain, define_op
from inductor_ext.lowerings.common.routes import decide
from inductor_ext.lowerings.index.rules import LIBRARY_RULES, LOSSES, RULES, Indices, Reals

aten = torch.ops.aten

_ONE_HOT = (torch.nn.functional.one_hot, aten.one_hot, aten.one_hot.default)
_is_inside_marked_op = ContextVar("inductor_ext is inside a marked op", default=False)


def _unchecked(x: ir.TensorBox, *rest: Any) -> ir.TensorBox:
    decide(Choice.STOCK, "this op was traced after our passes had run")
    return x


def _define(name: str, bounds: str) -> Any:
    """Defines a mark, which is an identity op. ``subject`` and ``place`` begin and end the message of its check."""
    op = define_op(
        f"{name}(Tensor x, str subject, str place, bool is_library_call, {bounds}) -> Tensor",
        eager=lambda x, *rest: x.clone(),
        fake=lambda x, *rest: x.new_empty_strided(x.shape, x.stride()),  # An op's layout may follow its index's.
        lowering=_unchecked,
    )
    torch.library.register_vmap(op, lambda info, batch_dims, x, *rest: (op(x, *rest), batch_dims[0]))
    return op


valid_indices = _define("valid_indices", "SymInt start, SymInt end")
valid_reals = _define("valid_reals", "float highest")


def is_users_op(*args: Any) -> bool:
    """Whether the op that is being traced takes the user's operands, and not ones that a decomposition computed."""
    outer = get_current_meta().get("original_aten")
    is_known = outer in RULES or getattr(outer, "overloadpacket", None) in LOSSES
    return is_known and not _is_inside_marked_op.get() and config.use_joint_graph_passes


def call_with_marks(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls ``op`` with a mark on each operand that it checks."""
    demands = RULES[op](*args)
    if not demands or any(statically_known_true(each.operand.numel() == 0) for each in demands):
        return LEAVE_TO_STOCK
    # Stock calls ATen if the indices are on another device than the tensor.
    is_library_call = op in LIBRARY_RULES or any(
        isinstance(each, Indices) and each.operand.device != args[0].device for each in demands
    )
    marked: dict[int, Tensor] = {}
    for demand in demands:
        key = id(demand.operand)
        marked[key] = _marked(marked.get(key, demand.operand), demand, is_library_call)
    args = tree_map_only(Tensor, lambda each: marked.get(id(each), each), args)
    return TraceAgain(lambda: _trace(op, args, kwargs))


def _trace(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    outer = _is_inside_marked_op.set(True)
    try:
        return op(*args, **kwargs)
    finally:
        _is_inside_marked_op.reset(outer)


def _marked(x: Tensor, demand: Indices | Reals, is_library_call: bool) -> Tensor:
    meta = get_current_meta()
    name = meta["original_aten"].overloadpacket.__name__.strip("_").removesuffix("_only").removesuffix("_forward")
    place = _in_brackets(meta.get("stack_trace"))
    texts = inert(f"{name}: {demand.noun}"), inert(place)
    if isinstance(demand, Reals):
        return valid_reals(x, *texts, is_library_call, demand.highest)
    if not guard_or_false(demand.size > 0):  # No index could stand in for a bad one, so the op has to wait.
        can_pass = x.new_full([], torch.sym_max(demand.size, 1 - x.numel())) > 0
        aten._assert_async.msg(can_pass, f"{name}: the axis is empty, so every {demand.noun} is out of range{place}")
    return valid_indices(x, *texts, is_library_call, -demand.size if demand.may_be_negative else 0, demand.size)


def mark_classes(root: fx.GraphModule) -> None:
    """Marks the classes of each ``one_hot`` in Dynamo's graph, since torch decomposes that op above autograd."""
    for module in graph_modules(root) if config.use_joint_graph_passes else ():
        for node in [each for each in module.graph.nodes if any(each.target is op for op in _ONE_HOT)]:
            given = dict(zip(("input", "num_classes"), node.args)) | node.kwargs
            classes, count = given.get("input"), given.get("num_classes", -1)
            # A tensor subclass would not know our op.
            if classes and count != -1 and type(example_of(classes)) in (Tensor, FakeTensor):
                with module.graph.inserting_before(node):
                    texts = "one_hot: class", inert(_in_brackets(node.stack_trace))
                    mark = module.graph.call_function(valid_indices, (classes, *texts, False, 0, count))
                mark.meta = {**classes.meta, "stack_trace": node.stack_trace}
                node.replace_input_with(classes, mark)
                module.recompile()


def _in_brackets(stack_trace: str | None) -> str:
    return f" ({place})" if (place := users_place(stack_trace)) else ""
