"""Computes the gradient of the table behind a gathered bias, with no atomics.

Stock adds the gradient of each element of the bias to its row of the table with an atomic. The order of those varies,
and they queue up: T5 sends millions of them to a few hundred numbers. We sort the indices, and add up each run of equal
ones. One thread adds a whole run, so each chunk of the indices gets a table of its own, and a sum joins those tables.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.attention.axes import is_same, shape_of
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.attention.region import is_zeros
from inductor_ext.lowerings.attention.search import keeps_size
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten

_SHORTEST_CHUNK = 256


class _Scatter(NamedTuple):
    """Adds ``values`` to the rows ``indices`` along the dimension ``dim`` of a table of zeros, where ``mask`` holds."""

    dim: int
    table: fx.Node
    indices: fx.Node
    values: fx.Node
    mask: fx.Node | None


def sum_tables_in_order(gradients: list[fx.Node]) -> None:
    """Replaces each scatter that takes one of the kernels' ``gradients`` to a table."""
    reached = list(gradients)
    for node in reached:
        for user in list(node.users):
            if (scatter := _as_scatter(user)) and scatter.values is node:
                editor, args = Editor(user), list(filter(None, scatter[1:]))
                editor.insert(editor.trace(functools.partial(_gradient, scatter.dim), *args), args, [user])
                editor.finish()
            elif user not in reached and (keeps_size(user) or packet_of(user) is aten.sum):
                reached.append(user)


def _as_scatter(node: Any) -> _Scatter | None:
    if packet_of(node) is aten._unsafe_masked_index_put_accumulate:
        table, mask, (*whole, indices), values = node.args
    elif packet_of(node) in (aten.index_put, aten._unsafe_index_put) and node.args[3:] == (True,):
        (table, (*whole, indices), values, _), mask = node.args, None
    else:
        return None
    if any(whole) or not indices or dtype_of(indices) not in (torch.int32, torch.int64) or not is_zeros(table):
        return None
    size, dim = shape_of(table), len(whole)
    expected = [*size[:dim], *shape_of(indices), *size[dim + 1 :]]
    is_whole = len(expected) == len(shape_of(values)) and all(map(is_same, expected, shape_of(values)))
    return _Scatter(dim, table, indices, values, mask) if is_whole else None


def _gradient(dim: int, table: Tensor, indices: Tensor, values: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    indices = indices.to(values.device)  # Eager takes indices from the CPU for a table on a GPU.
    values = values if mask is None else values.where(mask, 0)
    rows, count = table.shape[dim], indices.numel()
    chunk: Any = torch.sym_max(rows, _SHORTEST_CHUNK)
    chunks = (count + chunk - 1) // chunk
    own_rows = indices.flatten() % rows + torch.arange(count, device=indices.device) // chunk * rows
    values = values.reshape(*table.shape[:dim], count, *table.shape[dim + 1 :]).movedim(dim, 0)
    wide = values.reshape(count, -1).to(torch.promote_types(table.dtype, torch.float32))
    in_order, places = own_rows.sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(chunks * rows + 1, device=indices.device))
    sums = torch.segment_reduce(wide[places], "sum", offsets=starts, unsafe=True, initial=0)
    total = sums.view(chunks, rows, *values.shape[1:]).sum(0)
    return [total.movedim(0, dim).to(table.dtype).contiguous()]
