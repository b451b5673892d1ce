"""How the operands and the results of the op that is being lowered lie in memory.

Inductor leaves the layout of a computed buffer open until something needs its strides. Only ``freeze_layout`` closes
it. The other functions change nothing, and see an open layout as contiguous.
"""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V

from inductor_ext.codegen.common.arithmetic import is_multiple, known_divisor, ravel
from inductor_ext.lowerings.common.graph_queries import readers

WIDEST_ALIGNMENT = 16  # This many elements fill the widest load for any type.


def leaving_layouts_open() -> AbstractContextManager[Any]:
    """Lets the code in the block index buffers whose layouts are open. Inductor's own queries set the same flag."""
    return mock.patch.object(ir.FlexibleLayout, "allow_indexing", True)


def accesses_of(body: Callable[..., Any], *sizes: Sequence[sympy.Expr]) -> dependencies.ReadWrites:
    """Returns what ``body`` reads and writes, and leaves open layouts open."""
    with leaving_layouts_open():
        return dependencies.extract_read_writes(body, *sizes)


def freeze_layout(x: ir.IRNode) -> None:
    """Makes Inductor choose the strides of the buffer that ``memory_strides`` describes, so that those stay true."""
    read, _ = largest_read(x)
    if read and isinstance(buffer := V.graph.try_get_buffer(read.name), ir.ComputedBuffer):
        buffer.decide_layout()


def memory_strides(x: ir.IRNode) -> list[int]:
    """Returns how far a step along each dimension of ``x`` moves in the largest buffer that ``x`` is computed from.

    The strides in the FX graph would not do, because Inductor changes layouts, as it does around convolutions.
    """
    read, variables = largest_read(x)
    if read is None:
        return list(V.graph.sizevars.optimization_hints(ir.FlexibleLayout.contiguous_strides(x.get_size())))
    return [abs(stride) for stride in V.graph.sizevars.stride_hints(read.index, variables)]


def largest_read(x: ir.IRNode) -> tuple[dependencies.MemoryDep | None, list[sympy.Symbol]]:
    """Returns the read that ``memory_strides`` describes, and the variables that stand for the dimensions of ``x``."""
    accesses = accesses_of(x.make_loader(), x.get_size())
    direct = [dep for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep) and not dep.is_indirect()]
    read = max(direct, key=lambda dep: (len(dep.index.free_symbols), dep.numbytes_hint()), default=None)
    return read, accesses.range_vars or []


def is_channels_last(x: ir.IRNode, spatial_rank: int, allow_gaps: bool = False) -> bool:
    """Whether the channels of ``x``, which come just before its spatial dimensions, vary fastest in memory.

    Neighbouring channels must also be adjacent, as vector loads need them to be, unless ``allow_gaps`` is set.
    """
    if len(x.get_size()) <= spatial_rank:
        return False
    channel, *spatial = memory_strides(x)[-spatial_rank - 1 :]
    return 0 < channel < min(filter(None, spatial), default=2) and (allow_gaps or channel == 1)


def memory_order(rank: int, channels_last: bool, channel_dim: int = 1) -> list[int]:
    """Returns the dimensions of a dense tensor, from the slowest in memory to the fastest."""
    return sorted(range(rank), key=lambda dim: channels_last and dim == channel_dim)


def slowest_first(strides: Sequence[int]) -> list[int]:
    """Sorts the dimensions by falling stride. Those with stride 0, which are broadcast or have size one, come first."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))


def result_node() -> fx.Node:
    """Returns the node that is being lowered, or the node that takes its first result if it has several."""
    node = V.graph.current_node
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == 0), node)


def traced_result() -> torch.Tensor:
    """Returns the example of the first result of the node that is being lowered."""
    value = V.graph.current_node.meta["val"]
    return value if isinstance(value, torch.Tensor) else value[0]


def result_order(input_order: Sequence[int]) -> Sequence[int]:
    """Returns the order of the result's dimensions: eager's if the result leaves the graph, and else the input's."""
    if all(reader.op != "output" for reader in readers(result_node())):
        return input_order
    example = traced_result()
    strides = V.graph.sizevars.optimization_hints(ir.convert_shape_to_inductor(example.stride()))
    sizes = ir.convert_shape_to_inductor(example.shape)
    return slowest_first([0 if size == 1 else stride for size, stride in zip(sizes, strides)])


def alignment(size: Sequence[sympy.Expr], strides: Sequence[int]) -> int:
    """Returns the largest power of two known to divide the length and the start of every contiguous stretch."""
    if 1 not in strides or not size[strides.index(1)].is_number:
        return 1
    return math.gcd(WIDEST_ALIGNMENT, int(size[strides.index(1)]), *(stride for stride in strides if stride != 1))


def vector_length(x: ir.IRNode, dim: int) -> int:
    """Returns how many neighbours along ``dim`` one aligned load takes from the largest buffer that ``x`` reads."""
    (read, variables), size = largest_read(x), sympy.sympify(x.get_size()[dim])
    if read is None or not size.is_number:
        return 1
    rest = sympy.expand(read.index - variables[dim])
    if variables[dim].is_symbol and rest.has(variables[dim]):
        return 1
    return known_divisor(rest, math.gcd(WIDEST_ALIGNMENT, int(size)))


def is_flat_in_vectors(x: ir.IRNode, vector: int) -> bool:
    """Whether ``x`` can be computed on each aligned vector that holds an element of a row, also past the row's ends.

    That holds if every read either is the same along a row, or lies whole vectors away from where a contiguous ``x``
    would have that element, in a buffer of whole vectors.
    """
    accesses = accesses_of(x.make_loader(), x.get_size())
    variables = accesses.range_vars or []
    if accesses.index_exprs or not variables[-1].is_symbol:
        return False

    def is_flat(read: dependencies.Dep) -> bool:
        if not isinstance(read, dependencies.MemoryDep) or read.is_indirect():
            return False
        if not read.index.has(variables[-1]):
            return True
        distance = sympy.expand(read.index - ravel(variables, x.get_size()))
        layout = V.graph.get_buffer(read.name).get_layout()
        is_whole = layout.offset == 0 and is_multiple(layout.storage_size(), vector)
        return is_whole and not distance.has(variables[-1]) and known_divisor(distance, vector) == vector

    return all(map(is_flat, accesses.reads))
