"""Tells which nodes can make a NaN or an infinity out of operands that have none. Only their results need a check."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.common.graph_queries import is_view
from inductor_ext.lowerings.common.provenance import CAST, dtype_of
from inductor_ext.lowerings.index.marks import valid_reals

aten, prims = torch.ops.aten, torch.ops.prims

# These ops only fill, move or pick elements, or their results are bounded.
_BOUNDED = (
    *(aten.empty, aten.empty_strided, aten.empty_permuted, aten.full, aten.scalar_tensor, aten.rand, aten.randn),
    *(aten.clone, aten.copy, aten.copy_, aten._unsafe_view, aten.cat, aten.repeat, aten.constant_pad_nd, prims.rev),
    *(aten.index, aten._unsafe_index, aten.gather, aten.embedding, aten.where, prims.device_put, CAST.overloadpacket),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter, aten.diagonal_scatter),
    *(aten.abs, aten.neg, aten.relu, aten.maximum, aten.minimum, aten.clamp_min, aten.clamp_max, aten.amax, aten.amin),
    *(aten.tanh, aten.sigmoid, aten.erf, valid_reals.overloadpacket),
)
# With one tensor and a moderate number, these ops may overflow, but they give no NaN.
_SCALINGS = (aten.add, aten.sub, aten.mul, aten.div)


def is_checkable(node: fx.Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and (dtype in FLOAT_DTYPES or dtype.is_complex)


def is_suspect(node: Any, counts_infinities: bool) -> bool:
    if node.target is operator.getitem or not any(map(_is_inexact, tree_leaves(node.meta.get("val")))):
        return False
    numbers = [each for each in tree_leaves([node.args, node.kwargs]) if isinstance(each, float)]
    operands = [each.meta.get("val") for each in node.all_input_nodes]
    if node.target is aten.view.dtype or any(isinstance(each, torch.SymFloat) for each in operands):
        return True
    if any(_is_inexact(each.meta.get("val")) and not is_checkable(each) for each in node.all_input_nodes):
        return True
    if any(map(math.isnan, numbers)) or (counts_infinities and any(map(math.isinf, numbers))):
        return True
    if is_view(node) or packet_of(node) in _BOUNDED:
        return counts_infinities and _may_narrow(node)
    return counts_infinities or not _gives_no_nan(node)


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _may_narrow(node: fx.Node) -> bool:
    """Whether ``node`` converts to a type whose largest number is smaller."""
    is_cast = node.target is CAST or packet_of(node) in (aten.copy, aten.copy_)
    sources = [dtype for dtype in map(dtype_of, node.all_input_nodes) if dtype not in (None, torch.bool)]
    return is_cast and any(
        dtype is not dtype_of(node) and node.meta["val"].itemsize <= dtype.itemsize for dtype in sources
    )


def _gives_no_nan(node: Any) -> bool:
    if node.meta["val"].is_complex() if isinstance(node.meta["val"], Tensor) else True:
        return False
    number = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], (int, float)) else math.nan
    if packet_of(node) is aten.pow:
        return float(number).is_integer()
    # A number that is zero or infinite in float16 could meet an infinity, and give NaN.
    is_moderate = torch.finfo(torch.float16).tiny <= abs(number) <= torch.finfo(torch.float16).max
    return packet_of(node) is aten.exp or (packet_of(node) in _SCALINGS and is_moderate and not node.kwargs)
