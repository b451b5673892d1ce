"""Lowers the forward pools: picks between the portable form, the C++ loop and the Triton kernel."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from inductor_ext._bins import Axis
from inductor_ext.codegen import target
from inductor_ext.codegen.triton.pool import AvgPool, MaxPool, MaxPoolWithIndices, Pool
from inductor_ext.lowerings import pool_choice, pool_keys, pool_loops, pool_portable, pool_shared, pool_tiled
from inductor_ext.lowerings.family import decide
from inductor_ext.lowerings.ir_helpers import UNROLL_LIMIT, inlined, is_computed, realized
from inductor_ext.lowerings.rounding import as_stored

_NARROW = 4  # elements; in wider windows, the loads of neighbouring threads lie too far apart


def average(x: ir.TensorBox, bins: Sequence[sympy.Expr]) -> ir.TensorBox:
    axes = pooled_axes(x.get_size(), bins)
    if reason := pool_choice.forward(x, axes, is_average=True, with_indices=False):
        decide("C++ loop", reason)
        return pool_loops.forward(x, axes, "average")[0]
    if reason := why_portable(x, axes):
        decide("Inductor IR", reason)
        return realized(pool_portable.average(inlined(x), axes))
    return _tiled(x, axes)[0]


def maximum(x: ir.TensorBox, bins: Sequence[sympy.Expr]) -> tuple[ir.TensorBox, ir.TensorBox | None]:
    axes, with_indices = pooled_axes(x.get_size(), bins), _kind(V.graph.current_node) is MaxPoolWithIndices
    if reason := pool_choice.forward(x, axes, is_average=False, with_indices=with_indices):
        decide("C++ loop", reason)
        results = pool_loops.forward(x, axes, "maximum_with_indices" if with_indices else "maximum")
        return results[0], results[1] if with_indices else None
    if reason := why_portable(x, axes, with_indices):
        decide("Inductor IR", reason)
        if not with_indices:
            return realized(pool_portable.maximum(inlined(x), axes)), None
        if keyed := pool_keys.maximum_with_indices(as_stored(x), axes):
            return realized(keyed[0]), realized(keyed[1])
        x.realize()  # both passes must see the same bits, which a fused producer need not give
        return pool_portable.maximum_with_indices(as_stored(x), axes)
    results = _tiled(x, axes)
    return results[0], results[1] if with_indices else None


def _tiled(x: ir.TensorBox, axes: Sequence[Axis]) -> pool_shared.Results:
    siblings = _tiled_siblings(x, len(axes))
    pool_tiled.store_if_costly(x, axes)
    return pool_shared.results(x, siblings)


def _kind(node: fx.Node) -> type[Pool] | None:
    if node.target is torch.ops.inductor_ext.adaptive_avg_pool.default:
        return AvgPool
    if node.target is not torch.ops.inductor_ext.adaptive_max_pool.default:
        return None
    with_indices = any(user.target is not operator.getitem or user.args[1] == 1 for user in node.users)
    return MaxPoolWithIndices if with_indices else MaxPool


def _tiled_siblings(x: ir.TensorBox, rank: int) -> list[pool_shared.Member]:
    """The pools of ``x`` that get a tile kernel, the one that is being lowered among them."""
    members = []
    for node in V.graph.current_node.all_input_nodes[0].users:
        sizes: Any = node.args[1] if (kind := _kind(node)) else ()
        if not kind or len(sizes) != rank:
            continue
        if node is V.graph.current_node or all(isinstance(each, int) and each > 0 for each in sizes):
            axes = pooled_axes(x.get_size(), fx.map_arg(sizes, V.graph.env.__getitem__))
            if not why_portable(x, axes, kind is MaxPoolWithIndices):
                members.append(pool_shared.Member(node, kind, axes))
    return members


def pooled_axes(size: Sequence[sympy.Expr], bins: Sequence[sympy.Expr]) -> list[Axis]:
    simplify = V.graph.sizevars.simplify
    return [Axis(simplify(extent), simplify(sympy.sympify(count))) for extent, count in zip(size[-len(bins) :], bins)]


def why_portable(x: ir.TensorBox, axes: Sequence[Axis], with_indices: bool = False) -> str | None:
    if not target.uses_triton(x.get_device_or_error()):
        return "the device's code generator is not Triton"
    if with_indices:
        return None
    window = sympy_product([axis.widest for axis in axes])
    is_regular = all(axis.is_static and axis.step is not None for axis in axes)
    if is_regular and window <= UNROLL_LIMIT and axes[-1].widest <= _NARROW:
        return f"evenly spaced windows of {window} elements need no bin arithmetic"
    shared = len(V.graph.current_node.all_input_nodes[0].users) > 1
    if all(axis.bins == 1 for axis in axes) and shared and is_computed(x):
        return "as a plain reduction it can share a kernel with the other users of its input"
    return None
