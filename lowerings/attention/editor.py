"""Collects the changes that one attention makes to the joint graph."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import fwd_only, stable_topological_sort
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from inductor_ext.lowerings.attention.search import NotFusible
from inductor_ext.lowerings.common.graph_edits import PARTITIONER_TAGS, call_beside, call_in_same_pass, erase_unused
from inductor_ext.lowerings.common.graph_queries import is_backward

_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: torch.sym_max,
    Min: torch.sym_min,
}


class Editor:
    """New nodes may be put ahead of their operands, because ``finish`` sorts the graph."""

    def __init__(self, first: fx.Node) -> None:
        self._first, self._graph = first, first.graph  # ``first`` is the earliest node of the attention.
        self._replacements: dict[fx.Node, fx.Node] = {}
        self._sizes: list[fx.Node] = []

    def call(self, like: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call that has the source line of ``like``, and that the partitioner treats as it treats ``like``."""
        return call_in_same_pass(like, op, *args, **kwargs)

    def result(self, call: fx.Node, number: int) -> fx.Node:
        known = (user for user in call.users if user.target is operator.getitem and user.args[1] == number)
        return next(known, None) or self.call(call, operator.getitem, call, number)

    def results(self, op: Any, args: tuple[Any, ...], like: fx.Node, before: fx.Node, is_shared: bool) -> list[fx.Node]:
        """Adds a call of one of our ops. If it ``is_shared``, an equal call that another layer made serves instead."""
        equal = (
            each for each in self._graph.find_nodes(op="call_function", target=op) if list(each.args) == list(args)
        )
        if not (is_shared and (call := next(equal, None))):
            call = self.call(like, op, *args)
            call.meta["original_aten"] = op  # Inductor names a kernel after this.
            before.prepend(call)
        return [self.result(call, number) for number in range(len(call.meta["val"]))]

    def trace(self, fn: Callable[..., Sequence[Tensor]], *args: Any) -> fx.GraphModule:
        """Returns the graph of ``fn``, whose arguments are nodes and whole numbers."""
        values = fx.map_arg(args, lambda node: node.meta["val"])
        with self._first.meta["val"].fake_mode:
            return fwd_only(fn, values, run_functional_passes=False)

    def insert(self, traced: fx.GraphModule, args: Sequence[Any], places: Sequence[fx.Node]) -> None:
        """Makes each result of ``traced`` replace the node at its position in ``places``, and adds what it needs."""
        nodes = dict(zip(traced.graph.find_nodes(op="placeholder"), args, strict=True))

        def copied(node: fx.Node, place: fx.Node) -> Any:
            if node not in nodes:
                operands = {each: copied(each, place) for each in node.all_input_nodes}
                with self._graph.inserting_before(place):
                    nodes[node] = self._graph.node_copy(node, operands.__getitem__)
                nodes[node].meta |= {
                    key: place.meta[key] for key in ("stack_trace", *PARTITIONER_TAGS) if key in place.meta
                }
                for user in node.users:  # The results of one call belong to the same pass as that call.
                    if user.target is operator.getitem:
                        copied(user, place)
            return nodes[node]

        results: Any = traced.graph.output_node().args[0]
        for result, place in zip(results, places, strict=True):
            self.replace(place, copied(result, place))

    def size(self, size: Any) -> fx.Node | int:
        """Returns a node that computes a symbolic size from the inputs of the forward."""
        return size if isinstance(size, int) else self._size(size.node.expr)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        self._replacements[old] = new

    def finish(self) -> None:
        for old, new in self._replacements.items():
            old.replace_all_uses_with(new)
        erase_unused([*self._replacements, *self._sizes])
        if self._replacements:
            stable_topological_sort(self._graph)

    def _size(self, size: sympy.Expr) -> Any:
        if size.is_number:
            return int(size)
        inputs = [each for each in self._graph.find_nodes(op="placeholder") if not is_backward(each)]
        for node in self._graph.nodes:
            if node is self._first:
                break
            if _is_size(node.meta.get("val"), size) and not _reads_computed_tensor(node):
                return node
        for node in inputs:
            value = node.meta.get("val")
            for dim, each in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if _is_size(each, size):
                    return self._sized(torch.ops.aten.sym_size.int, node, dim)
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(functools.partial(self._sized, operator.mul), [self._size(size.base)] * size.exp)
        combine = next((each for kind, each in _OPERATORS.items() if isinstance(size, kind)), None)
        if not combine or not all(each.is_integer for each in size.args):
            raise NotFusible(f"its size {size} cannot be computed from the graph's inputs")
        return functools.reduce(functools.partial(self._sized, combine), map(self._size, size.args))

    def _sized(self, op: Callable[..., Any], *args: Any) -> fx.Node:
        self._sizes.append(call_beside(self._first, op, *args))
        return self._sizes[-1]


def _is_size(value: Any, size: sympy.Expr) -> bool:
    return isinstance(value, torch.SymInt) and value.node.expr == size


def _reads_computed_tensor(node: fx.Node) -> bool:
    """Whether a size is read from a tensor other than an input. Using it would keep that tensor alive."""
    return any(each.op != "placeholder" and isinstance(each.meta.get("val"), Tensor) for each in node.all_input_nodes)
