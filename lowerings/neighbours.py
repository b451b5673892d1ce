"""What surrounds the op that is being lowered: who reads its result, and how its input lies in memory."""

import math
import operator
from collections.abc import Iterator, Sequence
from unittest import mock

import sympy
import torch
from torch import fx
from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.codegen.triton.build_cost import ACCESS, BuildCost
from inductor_ext.lowerings.ir_helpers import storage_of
from inductor_ext.lowerings.provenance import CAST, packet_of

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
    """The nodes that use the data of ``node``, looking through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        else:
            yield user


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
    """Whether ``dim`` of ``node`` is the innermost of a graph output, which transposes and pointwise ops make of it."""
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


def operation_count(x: ir.IRNode) -> int:
    """How many operations each load of ``x`` runs besides the load itself."""
    source = storage_of(x)
    return source.inner_fn_opcount().num_ops - 1 if isinstance(source, ir.Pointwise) else 0


def operations(x: ir.IRNode) -> set[str]:
    """The names of the operations that each load of ``x`` runs, apart from loads and casts."""
    source = storage_of(x)
    return set(source.inner_fn_opcount().used_ops) - {"load", "to_dtype"} if isinstance(source, ir.Pointwise) else set()


def read_cost(x: ir.TensorBox, dims: Sequence[int]) -> BuildCost:
    """What a kernel spells out for each read of ``x`` as it walks along ``dims``. Other loads are shared."""
    if not operation_count(x):
        return ACCESS
    with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        accesses = dependencies.extract_read_writes(x.make_loader(), x.get_size())
    walked = [variable for dim in dims for variable in (accesses.range_vars or [])[dim].free_symbols]
    reads = [dep for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep)]
    return ACCESS * sum(dep.is_indirect() or dep.index.has(*walked) for dep in reads) + BuildCost(0, operation_count(x))


def store_if_costly(x: ir.TensorBox, dims: Sequence[int], reads: int, rest: BuildCost = ACCESS) -> None:
    """Gives ``x`` a buffer of its own if ``reads`` reads of it would make a kernel slow to build, with its ``rest``."""
    if operation_count(x) and not (rest + read_cost(x, dims) * reads).is_affordable:
        x.realize()


def memory_strides(x: ir.TensorBox, may_fix_layout: bool = True) -> list[int]:
    """Stride hints of the largest buffer that ``x`` is computed from. An open layout is fixed, or reads as contiguous.

    The FX graph's strides do not serve: Inductor changes layouts, as when it makes convolutions channels-last.
    """
    load = x.make_loader()

    def largest_read() -> tuple[dependencies.MemoryDep | None, list[sympy.Symbol]]:
        with mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
            accesses = dependencies.extract_read_writes(load, x.get_size())
        direct = [dep for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep) and not dep.is_indirect()]
        read = max(direct, key=lambda dep: (len(dep.index.free_symbols), dep.numbytes_hint()), default=None)
        return read, accesses.range_vars or []

    read, variables = largest_read()
    if may_fix_layout and read and isinstance(buffer := V.graph.try_get_buffer(read.name), ir.ComputedBuffer):
        buffer.decide_layout()
        read, variables = largest_read()
    if read is None:
        return list(V.graph.sizevars.optimization_hints(ir.FlexibleLayout.contiguous_strides(x.get_size())))
    return [abs(stride) for stride in V.graph.sizevars.stride_hints(read.index, variables)]


def slowest_first(strides: Sequence[int]) -> list[int]:
    """Dimensions by falling stride. Those that are broadcast or of size one (stride 0) come first."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))


def result_order(input_order: Sequence[int]) -> Sequence[int]:
    """The order in which to lay out the result: eager's if it leaves the graph, else that of the input."""
    node = V.graph.current_node
    if all(reader.op != "output" for reader in readers(node)):
        return input_order
    value = node.meta["val"]
    example = value if isinstance(value, torch.Tensor) else value[0]
    strides = V.graph.sizevars.optimization_hints(ir.convert_shape_to_inductor(example.stride()))
    sizes = ir.convert_shape_to_inductor(example.shape)
    return slowest_first([0 if size == 1 else stride for size, stride in zip(sizes, strides)])


def alignment(size: Sequence[sympy.Expr], strides: Sequence[int]) -> int:
    """The largest power of two known to divide the length and the start of every contiguous run, up to 16."""
    if 1 not in strides or not size[strides.index(1)].is_number:
        return 1
    return math.gcd(16, int(size[strides.index(1)]), *(stride for stride in strides if stride != 1))
