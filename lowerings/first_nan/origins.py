"""Says which op of the user's program each node of a traced graph comes from, and what the inputs are called.

An op is a node of Dynamo's graph. It may become many traced nodes, and those may hold a NaN that the op then removes.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from inductor_ext._core.blame import users_place
from inductor_ext._core.nodes import graph_modules

# A stack trace is the only note that torch copies from an op to all the nodes of its forward and its backward.
_STAMP = "\n(op {} of this graph)"
_NUMBER_IN_STAMP = re.compile(r"\(op (\d+) of this graph\)")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(.*?)'\]")
_ROOT_MODULE = re.compile(r"^(self|fn)(\.|$)")  # Dynamo calls a compiled module of torch's own ``fn``.
_VARIABLE = re.compile(r"\b[LG]\['(.*?)'\]")


class Op(NamedTuple):
    name: str
    module: str  # This is the path of the innermost module that runs the op, or else empty.
    place: str

    @property
    def whereabouts(self) -> str:
        known = ", ".join(filter(None, [self.module and f"in {self.module}", self.place]))
        return f" ({known})" if known else ""


@dataclass(frozen=True)
class Origins:
    """Describes the ops and the inputs of Dynamo's graph, in order. Its ``repr`` is part of the cache key."""

    ops: tuple[Op, ...] = ()
    inputs: tuple[str, ...] = ()

    @classmethod
    def stamp(cls, root: fx.GraphModule) -> "Origins":
        """Numbers the ops of Dynamo's graph."""
        calls = [node for module in graph_modules(root) for node in module.graph.nodes if node.op.startswith("call")]
        ops = tuple(map(_described, calls))
        for number, node in enumerate(calls):
            node.stack_trace = (node.stack_trace or "") + _STAMP.format(number)
        return cls(ops, tuple(map(_input_name, root.graph.find_nodes(op="placeholder"))))

    def op_of(self, node: fx.Node) -> Op:
        if (number := op_number(node)) is None:
            return Op(_name(node.meta.get("original_aten") or node.target), "", users_place(node.stack_trace))
        return self.ops[number]

    def input_name(self, placeholder: fx.Node) -> str:
        description: Any = placeholder.meta.get("desc")
        # It may be a part of a tensor subclass, or the memory that several inputs share.
        while whole := getattr(description, "base", None) or getattr(description, "base_of", None):
            description = whole
        position = getattr(description, "idx", None)
        return getattr(description, "target", placeholder.name) if position is None else self.inputs[position]


def op_number(node: fx.Node) -> int | None:
    numbers = _NUMBER_IN_STAMP.findall(node.stack_trace or "")
    return int(numbers[-1]) if numbers else None


def _described(node: fx.Node) -> Op:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return Op(_name(node.target), _readable(paths[-1]) if paths else "", users_place(node.stack_trace))


def _name(op: Any) -> str:
    op = getattr(op, "overloadpacket", op)
    return getattr(op, "__name__", str(op))


def _input_name(placeholder: fx.Node) -> str:
    source = getattr(placeholder, "_dynamo_source", None)
    return _readable(source.name) if source else placeholder.name


def _readable(path: str) -> str:
    """Turns Dynamo's ``L['self']._modules['head']._parameters['bias']`` into ``head.bias``."""
    path = _VARIABLE.sub(r"\1", _MEMBER.sub(r".\1", path))
    return _ROOT_MODULE.sub("", path)
