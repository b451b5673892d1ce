"""Chooses which axes each tile kernel of a separable op folds, and launches those kernels."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import multiprocessors_of
from inductor_ext.codegen.triton.tile.buffer import launch
from inductor_ext.codegen.triton.tile.build_cost import BuildCost
from inductor_ext.codegen.triton.window.cost import copy_microseconds
from inductor_ext.codegen.triton.window.kernel import WindowFold
from inductor_ext.codegen.triton.window.plan import plan_windows
from inductor_ext.codegen.triton.window.shape import WindowPlan, WindowShape
from inductor_ext.lowerings.common.ir_builders import Index, expression, inlined, stored
from inductor_ext.lowerings.common.layouts import (
    WIDEST_ALIGNMENT,
    alignment,
    freeze_layout,
    memory_order,
    memory_strides,
    slowest_first,
    traced_result,
)
from inductor_ext.lowerings.common.producers import operation_count, read_cost
from inductor_ext.lowerings.common.separable.cases import Separable

# It holds the kernels of one op, in the order in which they run.
Passes = list[tuple[WindowShape, WindowPlan]]


def fold(case: Separable) -> list[ir.TensorBox]:
    if _repeats_a_costly_producer(case):
        case = replace(case, sources=[inlined(stored(case.sources[0], _order(case))), *case.sources[1:]])
    order = _order(case)
    if case.enlarges:
        # A copy of the small operand costs less than loads that are far apart, or than a copy of the large result.
        case = replace(case, sources=[along(source, order) for source in case.sources])
    for shape, plan in min(choices(case, order), key=lambda choice: choice[1])[0]:
        part = case.first_part(list(shape.windows))

        def finish(*args: Any, part: Separable = part) -> Sequence[Any]:
            return part.finish(*args)[: len(part.dtypes)]

        program = WindowFold(part.name, part.loaded(), shape, plan, finish, part.tables)
        results = launch(program, part.result_size, order, part.dtypes)
        case = case.rest(list(shape.windows), results)
    return results


def _repeats_a_costly_producer(case: Separable) -> bool:
    """Whether storing the operand takes less time than computing it again in each thread that reads it."""
    if not operation_count(case.x):
        return False
    source, order = case.sources[0], _order(case)
    as_a_load = replace(case, sources=[expression(source, source.get_size(), _zero, source.dtype), *case.sources[1:]])
    moved = 2 * math.prod(map(hint, source.get_size())) * source.dtype.itemsize
    fused, apart = (min((time for _, time in choices(each, order)), default=math.inf) for each in (case, as_a_load))
    return apart + copy_microseconds(moved, multiprocessors_of(case.x)) < fused


def _zero(index: Index) -> Any:
    return ops.constant(0, torch.float32)


def needs_a_transposed_copy(case: Separable) -> bool:
    """Whether the result leaves the graph with another innermost dimension than the kernels would give it."""
    return _leaves_the_graph() and _order(case)[-1] != _with_ones_first(case, _traced_order())[-1]


def choices(case: Separable, order: Sequence[int]) -> Iterator[tuple[Passes, float]]:
    """Yields each way to share the axes among kernels that has a plan, with its estimated time."""

    @functools.cache
    def planned(done: frozenset[int], dims: tuple[int, ...]) -> tuple[WindowShape, tuple[WindowPlan, float] | None]:
        shape = _shape(case, order, done, dims)
        return shape, plan_windows(shape)

    def after(done: frozenset[int]) -> Iterator[tuple[Passes, float]]:
        if not (left := sorted(set(case.windows) - done)):
            yield [], 0.0
        for count in range(1, len(left) + 1):
            for dims in [tuple(left[-count:])] if case.fold.goes_inside_out else itertools.combinations(left, count):
                shape, best = planned(done, dims)
                if best:
                    yield from (([(shape, best[0]), *rest], best[1] + time) for rest, time in after(done | set(dims)))

    return after(frozenset())


def _shape(case: Separable, order: Sequence[int], done: frozenset[int], dims: Sequence[int]) -> WindowShape:
    """Describes the kernel that folds ``dims`` once the dimensions in ``done`` have been folded."""
    size = [case.windows[dim].bins if dim in done else extent for dim, extent in enumerate(case.x.get_size())]
    inner, is_last = order[-1], len(done) + len(dims) == len(case.windows)
    aligned = math.gcd(int(size[inner]), WIDEST_ALIGNMENT) if size[inner].is_number else 1
    read = case.fold.stored_dtypes
    if not done:
        aligned = math.gcd(aligned, *(_alignment(source, inner) for source in case.sources))
        read = [case.x.get_dtype(), *(source.dtype for source in case.sources[1:])]
    return WindowShape(
        size=size,
        windows={dim: case.windows[dim] for dim in dims},
        fold=case.fold,
        order=order,
        aligned=aligned,
        read_bytes=[dtype.itemsize for dtype in read],
        written_bytes=[dtype.itemsize for dtype in (case.dtypes if is_last else case.fold.stored_dtypes)],
        producer=BuildCost(1) if done else _cost_of_an_element(case.sources[0], dims),
        multiprocessors=multiprocessors_of(case.x),
    )


def _cost_of_an_element(source: ir.Pointwise, dims: Sequence[int]) -> BuildCost:
    """A load that does not vary along ``dims``, such as that of a scale for each channel, is not repeated."""
    return BuildCost(max(read_cost(source, dims).accesses, 1), source.inner_fn_opcount().num_ops - 1)


def _alignment(source: ir.Pointwise, inner: int) -> int:
    strides = memory_strides(source)
    return (
        WIDEST_ALIGNMENT if strides[inner] == 0 else alignment(source.get_size(), strides) if strides[inner] == 1 else 1
    )


def _order(case: Separable) -> list[int]:
    """Returns the order of the result's dimensions, slowest first.

    It is the operand's, unless the result is the larger of the two and is wanted in another order.
    """
    size, strides = case.x.get_size(), memory_strides(case.x)
    # The strides do not tell where a dimension belongs if it is broadcast, or if it has one element and will grow.
    is_unclear = any(
        stride == 0 and (size[dim] != 1 or case.result_size[dim] != 1) for dim, stride in enumerate(strides)
    )
    if case.enlarges and _leaves_the_graph():
        order = _traced_order()
    elif case.enlarges and len(size) == 4 and V.graph.current_node in V.graph.nodes_prefer_channels_last:
        order = memory_order(4, channels_last=True)
    else:
        order = _traced_order() if is_unclear else slowest_first(strides)
    return _with_ones_first(case, order)


def _with_ones_first(case: Separable, order: Sequence[int]) -> list[int]:
    return sorted(order, key=lambda dim: not case.x.get_size()[dim] == case.result_size[dim] == 1)


def _traced_order() -> list[int]:
    return slowest_first(V.graph.sizevars.optimization_hints(ir.convert_shape_to_inductor(traced_result().stride())))


def _leaves_the_graph() -> bool:
    node = V.graph.current_node
    results = [node, *(user for user in node.users if user.target is operator.getitem)]
    return any(each in V.graph.user_visible_output_strides for each in results)


def along(source: ir.Pointwise, order: Sequence[int]) -> ir.Pointwise:
    """Returns ``source``, or a copy of it if its memory does not run along the last dimension of ``order``."""
    freeze_layout(source)
    strides = memory_strides(source)
    is_across = strides[order[-1]] > min(filter(None, strides), default=1)
    return inlined(stored(source, order)) if is_across else source
