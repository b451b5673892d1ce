"""Questions about the readers of a node in an FX graph, whose answers decide which form of an op fuses best."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.arithmetic import traced_hint
from inductor_ext.lowerings.common.provenance import CAST

aten = torch.ops.aten

_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.var_mean)


def is_pointwise(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and (torch.Tag.pointwise in op.tags or op is CAST)


def is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (isinstance(node.target, OpOverload) and node.target.is_view)


def is_reduction(node: fx.Node) -> bool:
    return packet_of(node) in _REDUCTIONS


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def has_same_shape(first: Any, second: Any) -> bool:
    shapes = first.meta["val"].shape, second.meta["val"].shape
    return len(shapes[0]) == len(shapes[1]) and all(statically_known_true(a == b) for a, b in zip(*shapes))


def typical_elements(node: fx.Node) -> int:
    """Returns the size of the tensor that ``node`` gives, by the examples of symbolic sizes. It is 0 for no tensor."""
    value = node.meta.get("val")
    return math.prod(map(traced_hint, value.shape)) if isinstance(value, torch.Tensor) else 0


def is_lookup(node: fx.Node) -> bool:
    """Whether ``node`` picks elements of its first operand, and so has Inductor compute only those."""
    return node.target in (aten.gather.default, aten.index.Tensor)


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the nodes that use the data of ``node``, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        else:
            yield user


def second_result_is_read(node: fx.Node) -> bool:
    return any(user.target is not operator.getitem or user.args[1] == 1 for user in node.users)


def all_readers_fuse(node: fx.Node) -> bool:
    return all(is_pointwise(reader) or is_reduction(reader) for reader in readers(node))


def final_readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the nodes that read ``node``, directly or through pointwise ops of its size, and that are no such ops."""
    numel = node.meta["val"].numel()
    pending, seen = [node], {node}
    while pending:
        for reader in readers(pending.pop()):
            if not (is_pointwise(reader) and statically_known_true(reader.meta["val"].numel() == numel)):
                yield reader
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)


def feeds_reduction(node: fx.Node) -> bool:
    """Whether a reduction of the same size reads ``node``, directly or through pointwise ops."""
    return any(map(is_reduction, final_readers(node)))


def private_producers(
    consumers: Iterable[fx.Node],
    operands: Iterable[fx.Node],
    is_inlinable: Callable[[fx.Node], bool] = lambda node: is_pointwise(node) or is_view(node),
) -> list[fx.Node]:
    """Returns those of ``operands`` and of their ancestors that could be inlined, and that only ``consumers`` need."""
    private, found, pending = set(consumers), [], list(operands)
    while pending:
        node = pending.pop()
        is_private = all(user in private or _gives_only_sizes(user) for user in node.users)
        if node not in private and is_private and is_inlinable(node):
            private.add(node)
            found.append(node)
            pending += node.all_input_nodes
    return found


def _gives_only_sizes(node: fx.Node) -> bool:
    """Whether ``node`` is a symbolic size, or an absorbed pad that stays in the graph because its sizes are used."""
    is_pad = node.target is aten.constant_pad_nd.default
    return node.target is aten.sym_size.int or (is_pad and all(map(_gives_only_sizes, node.users)))


def leaves_with_unit_stride(node: fx.Node, dim: int) -> bool:
    """Whether ``node`` reaches a graph output, through permutes and pointwise ops, in which ``dim`` is innermost."""
    pending, seen = [(node, dim)], {node}
    while pending:
        source, dim = pending.pop()
        for user in source.users:
            if user.op == "output" and statically_known_true(source.meta["val"].stride(dim) == 1):
                return True
            is_permute = user.target is aten.permute.default
            if user not in seen and (is_permute or is_pointwise(user) or user.target is aten.slice.Tensor):
                seen.add(user)
                rank = source.meta["val"].dim()
                order = [each % rank for each in user.args[1]] if is_permute else range(rank)  # type: ignore[union-attr]
                pending.append((user, order.index(dim % rank) - rank))
    return False
