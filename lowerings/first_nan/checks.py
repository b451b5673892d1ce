"""Adds a check to each input of a graph, and to each result of an op that can make a NaN.

The checks are reported in program order. So the first one that fails belongs to an op whose operands had passed.
"""

import math
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import fx

from inductor_ext._core.nodes import bodies_of, is_control_flow, is_root
from inductor_ext.lowerings.asserts.liveness import is_forward
from inductor_ext.lowerings.asserts.offenders import add_check, check_result
from inductor_ext.lowerings.common.graph_edits import call_beside
from inductor_ext.lowerings.common.graph_queries import is_backward
from inductor_ext.lowerings.common.provenance import CAST
from inductor_ext.lowerings.first_nan.origins import Origins, op_number
from inductor_ext.lowerings.first_nan.suspects import is_checkable, is_suspect

aten = torch.ops.aten


class FirstNaN:
    def __init__(self, origins: Origins, counts_infinities: bool) -> None:
        self._origins = origins
        self._counts_infinities = counts_infinities

    def __call__(self, graph: fx.Graph) -> None:
        """Adds the checks to a whole program and to its subgraphs. A subgraph alone does not know what calls it."""
        if is_root(graph):
            inputs: Any = graph.find_nodes(op="placeholder")
            is_training = any(map(is_backward, inputs))
            readers = {node: _first_reader(node) for node in inputs if is_checkable(node)}
            self._check_results(graph, lambda node: is_training and not is_forward(node))
            self._check_inputs(graph, {node: reader for node, reader in readers.items() if reader})

    def _check_inputs(self, graph: fx.Graph, readers: dict[fx.Node, fx.Node]) -> None:
        """The inputs of each pass are checked before its first op, so that the fault is theirs and not an op's."""
        calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for node, reader in readers.items():
            op = self._origins.op_of(reader)
            if is_backward(node):
                subject, start = f"the gradient that enters the backward at {op.name}", _first_of_backward(calls)
            else:
                subject, start = f"the input {self._origins.input_name(node)}, which {op.name} reads,", calls[0]
            self._check(node, start, reader, f"{subject} already holds", op.whereabouts)

    def _check_results(self, graph: fx.Graph, in_backward: Callable[[fx.Node], bool]) -> None:
        """Checks each value that may hold a new NaN, and that leaves the user's op which computed it."""

        def op_of(node: fx.Node) -> tuple[object, bool]:
            number = op_number(node)
            return node if number is None else number, in_backward(node)

        suspects: set[fx.Node] = set()
        results = []
        for node in [each for each in graph.nodes if each.op in ("call_function", "get_attr")]:
            for body in bodies_of(node) if is_control_flow(node) else ():
                self._check_body(body, in_backward(node))
            op = op_of(node)
            own_operands = [each for each in node.all_input_nodes if op_of(each) == op or node.target is getitem]
            if not suspects.isdisjoint(own_operands) or is_suspect(node, self._counts_infinities):
                suspects.add(node)
                # What a forward only saves for the backward, such as the log of a sum, is no result.
                users = [user for user in node.users if _leaves_graph(user) or in_backward(user) == op[1]]
                if is_checkable(node) and any(_leaves_graph(user) or op_of(user) != op for user in users):
                    results.append((node, node.next))
        for node, following in results:
            origin = self._origins.op_of(node)
            subject = f"the backward of {origin.name}" if in_backward(node) else origin.name
            self._check(node, following, node, f"{subject}: the result is the first to hold", origin.whereabouts)

    def _check_body(self, body: fx.GraphModule, in_backward: bool) -> None:
        self._check_results(body.graph, lambda node: in_backward and not is_forward(node))
        body.recompile()

    def _check(self, x: fx.Node, before: fx.Node, like: fx.Node, subject: str, whereabouts: str) -> None:
        def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
            node = call_beside(before, op, *args, **kwargs)
            node.stack_trace, node.meta["partitioner_tag"] = like.stack_trace, x.meta.get("partitioner_tag")
            node.meta.pop("original_aten", None)
            return node

        value = x.meta["val"]
        if not self._counts_infinities:
            add_check(check_result, call(aten.ne.Tensor, x, x), [f"{subject} a NaN{whereabouts}"])
            return
        # Fused code keeps half precision in float32, where a value that overflows in eager is still finite.
        limit = _first_to_overflow(value.dtype) if value.itemsize == 2 else math.inf
        wide = call(aten.abs.default, x) if value.is_complex() else x
        wide = call(CAST, wide, torch.float32) if value.itemsize == 2 else wide
        is_finite = call(aten.lt.Scalar, call(aten.abs.default, wide), limit)
        zero = call(aten.full.default, [], 0, dtype=wide.meta["val"].dtype, device=value.device)
        ending = f", which is not finite in {str(value.dtype).removeprefix('torch.')}{whereabouts}"
        add_check(check_result, call(aten.where.self, is_finite, zero, wide), [f"{subject} ", ending])


def _leaves_graph(user: fx.Node) -> bool:
    return user.op == "output" or user.target is aten.copy_.default


def _first_reader(placeholder: fx.Node) -> fx.Node | None:
    """Returns the first op that reads the elements of an input. An input that no op reads may hold anything."""
    writes = (aten.copy_.default, aten.copy.default)
    readers = (user for user in placeholder.users if user.target not in writes or user.args[1] is placeholder)
    return min((user for user in readers if user.op != "output" and user.target is not aten.sym_size.int), default=None)


def _first_of_backward(calls: list[fx.Node]) -> fx.Node:
    return next((node for node in calls if not is_forward(node)), calls[-1].graph.output_node())


def _first_to_overflow(dtype: torch.dtype) -> float:
    """Returns the value halfway between the largest number of ``dtype`` and the power of two above it."""
    largest = torch.finfo(dtype).max
    return (largest + 2.0 ** math.ceil(math.log2(largest))) / 2
