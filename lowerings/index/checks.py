"""Replaces each mark with a check of its operand, and hands the op a stand-in that is in range.

With the stand-in, a bad index touches no bad address. So the op need not wait for the outcome of the check.
"""

import operator
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import torch
from torch import fx
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core import decisions
from inductor_ext._core.nodes import bodies_of, is_control_flow, is_root, packet_of
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.asserts.offenders import add_check, check_range
from inductor_ext.lowerings.common.graph_edits import call_in_same_pass, erase_unused, replace
from inductor_ext.lowerings.common.graph_queries import is_backward, is_view
from inductor_ext.lowerings.common.provenance import CAST
from inductor_ext.lowerings.index.bounds import Bounds, Prover
from inductor_ext.lowerings.index.marks import valid_indices, valid_reals
from inductor_ext.lowerings.index.routes import ROUTES, Operand

aten = torch.ops.aten


def replace_marks(graph: fx.Graph) -> None:
    """Replaces the marks of a whole program and of its subgraphs. A subgraph alone does not know what calls it."""
    if is_root(graph):
        _replace_marks(graph, is_in_kernel_function=False)


def _replace_marks(graph: fx.Graph, is_in_kernel_function: bool) -> None:
    prover = Prover()
    stand_ins: dict[tuple[Any, ...], fx.Node] = {}
    node: Any
    for node in list(graph.nodes):
        for body in bodies_of(node):
            _replace_marks(body.graph, is_in_kernel_function or not is_control_flow(node))
            body.recompile()
        if node.target not in (valid_indices, valid_reals):
            continue
        mark, result = _Mark(node, prover), node.args[0]
        case = Operand(target_of(mark.device), mark.is_proved_valid, mark.is_library_call, is_in_kernel_function)
        if route := ROUTES.first(case):
            decisions.record(check_range, result.meta["val"], route.choice, route.reason, node)
        else:
            if mark.key not in stand_ins:
                stand_ins[mark.key] = mark.checked()
            result = mark.broadcast_again(stand_ins[mark.key])
        replace(node, result)


def drop_check(stand_in: Any) -> None:
    """Removes the check that belongs to ``stand_in`` in a backward, for a caller who knows that it cannot fail."""
    while packet_of(stand_in) in (aten.expand, aten.unsqueeze):
        stand_in = stand_in.args[0]
    tests = [user for user in stand_in.users if user.target is aten.eq.Tensor and user.args[0] is stand_in]
    for check in [check for test in tests for offenders in test.users for check in offenders.users]:
        if check.target is check_range and is_backward(check):
            operands = check.all_input_nodes
            check.graph.erase_node(check)
            erase_unused(operands)


class _Mark:
    """One call of ``valid_indices`` or ``valid_reals``, which can add the nodes that replace it."""

    def __init__(self, node: Any, prover: Prover) -> None:
        self._node = node
        self._x, subject, place, self.is_library_call, *self._limits = node.args
        self._subject, self._place = unquote(subject), unquote(place)
        # Each value is checked once, however often a broadcast repeats it.
        self._broadcasts: list[Any] = []
        while packet_of(self._x) in (aten.expand, aten.unsqueeze):
            self._broadcasts.insert(0, self._x)
            self._x = self._x.args[0]
        self._dtype = self._x.meta["val"].dtype
        self._bounds = prover(self._x)
        # This is the device of the marked op's first operand. The indices of a GPU tensor may be on the CPU.
        self.device = next(iter(node.users), node).all_input_nodes[0].meta["val"].device
        self.key = self._x, node.meta.get("partitioner_tag"), *self._limits

    @property
    def is_proved_valid(self) -> bool:
        return bool(self._bounds and self._bounds.lie_within(self._valid_indices))

    @property
    def _valid_indices(self) -> Bounds:
        start, end = fx.map_arg(self._limits, lambda each: each.meta["val"])
        return Bounds(start, end - 1)

    def checked(self) -> fx.Node:
        """Adds the check, and returns the stand-in."""
        return self._checked_indices() if self._node.target is valid_indices else self._checked_reals()

    def broadcast_again(self, stand_in: fx.Node) -> fx.Node:
        for view in self._broadcasts:
            stand_in = self._call(view.target, stand_in, *view.args[1:])
        return stand_in

    def _checked_indices(self) -> fx.Node:
        (start, end), valid, widest = self._limits, self._valid_indices, torch.iinfo(self._dtype)
        stand_in = x = self._x
        if not statically_known_true(valid.high >= widest.max):
            last = self._call(operator.sub, end, 1) if isinstance(end, fx.Node) else end - 1
            stand_in = self._call(aten.clamp_max.default, stand_in, last)
        if not statically_known_true(valid.low <= widest.min):
            stand_in = self._call(aten.clamp_min.default, stand_in, start)
        texts = [" is out of range [", ", ", f"){self._place}"]
        self._check(self._call(aten.eq.Tensor, stand_in, x), texts, self._limits)
        self._drop_torchs_own_asserts()
        return stand_in

    def _checked_reals(self) -> fx.Node:
        stand_in, (highest,) = self._x, self._limits
        # Fused code may round otherwise than eager does: on a GPU, ``x / x`` can be just above one.
        slack = 0.0 if _is_exactly_bounded(self._x) else 2 * torch.finfo(self._dtype).eps
        sides = self._call(aten.ge.Scalar, self._x, -slack), self._call(aten.le.Scalar, self._x, highest + slack)
        is_valid = self._call(aten.logical_and.default, *sides)
        self._check(is_valid, [f" is out of range [0, {highest:g}]{self._place}"], [])
        if slack:
            stand_in = self._call(aten.clamp_min.default, self._call(aten.clamp_max.default, stand_in, highest), 0.0)
        # No real number makes generated code fault, but ATen's kernels have asserts of their own.
        may_reach_aten = self.is_library_call or config.fallback_random or config.fallback_by_default
        return self._call(aten.where.self, is_valid, stand_in, self._constant(1)) if may_reach_aten else stand_in

    def _check(self, is_valid: fx.Node, later_texts: list[str], sizes: list[Any]) -> None:
        """Adds a check of the elements that are not valid. Zero is in every range, so it stands for the others."""
        offenders = self._call(aten.where.self, is_valid, self._constant(0), self._x)
        names_no_pass = is_backward(self._node) and "backward" not in self._subject
        subject = self._subject.replace(":", " in the backward:") if names_no_pass else self._subject
        add_check(check_range, offenders, [f"{subject} ", *later_texts], sizes)

    def _drop_torchs_own_asserts(self) -> None:
        """Removes the asserts that newer torch puts in ``one_hot``. They show no value, and cost further launches."""
        for node in self._node.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            if node.stack_trace == self._node.stack_trace and node.args[1].startswith("one_hot: Class values"):
                condition = node.args[0]
                node.graph.erase_node(node)
                erase_unused([condition])

    def _constant(self, number: int) -> fx.Node:
        return self._call(aten.full.default, [], number, dtype=self._dtype, device=self._x.meta["val"].device)

    def _call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return call_in_same_pass(self._node, op, *args, **kwargs)


def _is_exactly_bounded(x: Any) -> bool:
    """Whether no rounding in fused code can move ``x`` out of its range. That holds for an input and a sigmoid."""
    while is_view(x) or x.target is CAST:
        x = x.args[0]
    return x.op == "placeholder" or packet_of(x) is aten.sigmoid
