"""Questions about the readers of a node in an FX graph, whose answers decide which form of an op fuses best."""

import operator
from collections.abc import Iterator

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.nodes import packet_of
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


def feeds_reduction(node: fx.Node) -> bool:
    """Whether a reduction of the same size reads ``node``, directly or through pointwise ops."""
    numel = node.meta["val"].numel()
    pending, seen = [node], {node}
    while pending:
        for reader in readers(pending.pop()):
            if is_reduction(reader):
                return True
            same_size = is_pointwise(reader) and statically_known_true(reader.meta["val"].numel() == numel)
            if same_size and reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return False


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
