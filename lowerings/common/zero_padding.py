"""Finds the zero padding around a convolution's operand in an FX graph, so that the convolution can absorb it."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

aten = torch.ops.aten


def without_zeros(node: fx.Node) -> tuple[fx.Node, list[int]]:
    """Returns the tensor that ``node`` extends with zeros, and the number of zeros in front along each spatial axis.

    It returns ``node`` itself for a scatter that also casts or broadcasts, and for an empty tensor, which has no
    address.
    """
    outer = node.meta["val"]
    bare, in_front = _padded_operand(node, outer.dim())
    inner = bare.meta["val"]
    is_alike = (inner.dtype, inner.device, inner.dim()) == (outer.dtype, outer.device, outer.dim())
    is_alike = is_alike and all(statically_known_true(a == b) for a, b in zip(inner.shape[:2], outer.shape))
    if is_alike and not any(guard_or_false(size == 0) for size in inner.shape[2:]):
        return bare, [in_front.get(dim, 0) for dim in range(2, outer.dim())]
    return node, [0] * (outer.dim() - 2)


def constant_pads(node: Any) -> list[int] | None:
    """Returns the pads of ``node``, last axis first, if it adds zeros or crops by amounts that are not symbolic."""
    if node.target is not aten.constant_pad_nd.default or node.kwargs:
        return None
    _, pads, *value = node.args
    is_spatial = not any(pads[2 * (node.meta["val"].dim() - 2) :])
    return list(pads) if all(isinstance(pad, int) for pad in pads) and is_spatial and not any(value) else None


def _padded_operand(node: Any, rank: int) -> tuple[fx.Node, dict[int, int]]:
    if (pads := constant_pads(node)) and min(pads) >= 0:
        return node.args[0], dict(zip(reversed(range(rank)), pads[::2]))
    # The gradient of a slice has this form.
    if node.target is aten.slice_scatter.default and len(node.args) == 5 and not node.kwargs:
        base, x, dim, start, _ = node.args
        is_zeros = base.target is aten.full.default and base.args[1] == 0
        if is_zeros and dim % rank >= 2 and isinstance(start, int) and start >= 0:
            return x, {dim % rank: start}
    return node, {}
