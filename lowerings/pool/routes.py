"""Who computes an adaptive pool or its gradient, and why.

Nothing fuses with a C++ loop, so a loop has to gain more than the extra pass over memory that a neighbour then takes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPool, MaxPoolWithIndices, Pool
from inductor_ext.lowerings.common.cpp_workarounds import fills_no_vector
from inductor_ext.lowerings.common.graph_queries import all_readers_fuse, second_result_is_read
from inductor_ext.lowerings.common.ir_builders import UNROLL_LIMIT
from inductor_ext.lowerings.common.layouts import freeze_layout
from inductor_ext.lowerings.common.producers import is_computed
from inductor_ext.lowerings.common.routes import GENERATED_LOOPS, Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.pool import cpp, patches, portable, portable_gradients, shared, triton, triton_gradients
from inductor_ext.lowerings.pool.cases import Forward, Gradient, Operands, pooled_axes

_IN_MEMORY_ORDER = "the input has channels last and large windows, which our loop reads in the order of memory"
_SYMBOLIC = "our loop looks the windows up in a table, where Inductor would divide by symbolic sizes"
_UNEVEN = "there is nothing to fuse, and our loop looks uneven windows up in a table in place of masks and divisions"
_SMALL_WINDOWS = "its windows are small and evenly spaced, so Inductor's own kernel is as fast and fuses more freely"
_PATCHES = "each thread computes a patch of results, which share their loads and the bounds of their windows"
_WHOLE_ROWS = "there is nothing to fuse, and our kernel loads the taps of a row together, which Inductor does not"
_SHARED_REDUCTION = "as a plain reduction it can share a kernel with the other readers of its input"
_SPARSE = "few elements get a gradient, so the result is zeroed and only those are written"


def _is_strided_for_inductor(case: Forward) -> bool:
    """Whether Inductor's C++ would walk each large window once for every vector of channels."""
    is_plain = case.is_evenly_spaced and not case.with_indices and not is_computed(case.x)
    is_strided = is_plain and hint(case.window) > 2 * UNROLL_LIMIT and case.is_channels_last
    return is_strided and (not case.is_global or case.guard_fits_global_loop())


def _gains_from_one_pass(case: Forward) -> bool:
    """Whether the loop suits a max pool with indices. It keeps the positions in 32-bit lanes.

    If the windows are evenly spaced and contiguous, fusing with a producer gains more than the loop does.
    """
    gains = case.with_indices and (case.is_channels_last or case.has_no_producer or not case.is_evenly_spaced)
    return gains and case.guard_plane_is_below(2**31)


def _would_be_scalar(case: Forward) -> bool:
    is_large_maximum = case.kind is MaxPool and case.is_evenly_spaced and hint(case.window) > UNROLL_LIMIT
    has_short_rows = case.bins[-1] != 1 and fills_no_vector(case.target, hint(case.axes[-1].size))
    return is_large_maximum and has_short_rows and not case.is_channels_last


def _is_uneven(case: Forward) -> bool:
    return not case.is_evenly_spaced and not case.with_indices


def _is_inlined(case: Gradient) -> bool:
    return case.suits_its_consumers and not case.guard_enlarges()


def _loop(reason: str, when: Callable[[Any], object], lower: Callable[[Any], Any] = cpp.forward) -> Route:
    return Route(Choice.CPP_LOOP, reason, lambda case: case.fits_cpp_loop and when(case), lower)


def _tiled(case: Forward) -> Sequence[ir.TensorBox]:
    siblings = [each for each in _pools_of_the_same_input(case) if _gets_the_pool_kernel(each)]
    triton.store_costly_producer(case.x, case.axes)
    return shared.results(case, siblings)


def _patches(reason: str, when: Callable[[Forward], bool]) -> Route:
    """An average and a maximum over the same windows do not take this route, since the others give both in one pass."""

    def applies(case: Forward) -> bool:
        return when(case) and sum(each.bins == case.bins for each in _pools_of_the_same_input(case)) == 1

    return Route(Choice.TILE_KERNEL, reason, applies, patches.forward)


def _gets_the_pool_kernel(case: Forward) -> bool:
    return (route := ROUTES.first(case)) is not None and route.lower is _tiled


ROUTES = RouteTable(
    {
        # ATen answers the calls that are errors or have nothing to compute, which keeps its exact behaviour.
        Operands: [
            Route(
                Choice.ATEN,
                "{case.x.dtype} is not a floating-point type that eager pools",
                when=lambda case: case.x.dtype not in FLOAT_DTYPES,
            ),
            Route(
                Choice.ATEN,
                "the input or the output is empty",
                when=lambda case: any(guard_or_false(size <= 0) for size in (*case.x.shape, *case.other_sizes)),
            ),
        ],
        Forward: [
            _loop(_IN_MEMORY_ORDER, _is_strided_for_inductor),
            _loop("our loop finds the maxima and their indices in one pass, in vectors", _gains_from_one_pass),
            _loop("the rows are too short for Inductor to vectorise their maximum", _would_be_scalar),
            _loop(_SYMBOLIC, lambda case: _is_uneven(case) and not case.is_static),
            _loop(
                _IN_MEMORY_ORDER,
                lambda case: _is_uneven(case) and case.is_channels_last and hint(case.window) > UNROLL_LIMIT,
            ),
            _loop(_UNEVEN, lambda case: _is_uneven(case) and not case.is_channels_last and case.has_no_producer),
            without_tile_kernels(portable.forward),
            _patches(_WHOLE_ROWS, lambda case: case.gains_from_whole_rows),
            Route(Choice.INDUCTOR_IR, _SMALL_WINDOWS, lambda case: case.needs_no_bin_arithmetic, portable.forward),
            Route(Choice.INDUCTOR_IR, _SHARED_REDUCTION, lambda case: case.can_share_a_reduction, portable.forward),
            Route(Choice.TILE_KERNEL, "it shares the pass of an earlier pool of its input", shared.is_lowered, _tiled),
            _patches(_PATCHES, lambda case: case.suits_window_kernel),
            Route(Choice.TILE_KERNEL, "it works out the bounds of each window once, and not per element", lower=_tiled),
        ],
        Gradient: [
            _loop(
                "on a CPU, our loop's scatter is faster than a gather, and repeats as exactly",
                lambda case: case.indices is not None,
                cpp.gradient,
            ),
            _loop(_SYMBOLIC, lambda case: not case.is_even and not case.is_static, cpp.gradient),
            _loop(_UNEVEN, lambda case: not case.is_even and not all_readers_fuse(V.graph.current_node), cpp.gradient),
            Route(
                Choice.TILE_KERNEL,
                _PATCHES,
                when=lambda case: case.target.has_tile_kernels and case.suits_window_kernel and not _is_inlined(case),
                lower=patches.gradient,
            ),
            # The gradient of a pool that enlarges is itself a pool.
            Route(
                Choice.INDUCTOR_IR,
                GENERATED_LOOPS,
                when=lambda case: case.guard_enlarges() and not case.target.has_tile_kernels,
                lower=portable_gradients.as_a_pool,
            ),
            Route(
                Choice.INDUCTOR_IR,
                _SMALL_WINDOWS,
                when=lambda case: case.guard_enlarges() and case.transposed.needs_no_bin_arithmetic,
                lower=portable_gradients.as_a_pool,
            ),
            Route(
                Choice.INDUCTOR_IR,
                _SHARED_REDUCTION,
                when=lambda case: case.guard_enlarges() and case.transposed.can_share_a_reduction,
                lower=portable_gradients.as_a_pool,
            ),
            Route(
                Choice.TILE_KERNEL,
                "the pool enlarges its input, so our pooling kernel sums the bins over each element",
                when=lambda case: case.guard_enlarges(),
                lower=triton_gradients.as_a_pool,
            ),
            # In the gradient of any other pool, at most two bins along each axis cover an element.
            Route(
                Choice.INDUCTOR_IR,
                _SPARSE,
                when=lambda case: case.is_sparse and not case.target.has_tile_kernels,
                lower=portable_gradients.zeroed_and_overwritten,
            ),
            Route(Choice.TILE_KERNEL, _SPARSE, when=lambda case: case.is_sparse, lower=triton_gradients.sparse),
            without_tile_kernels(portable_gradients.gathered),
            Route(
                Choice.INDUCTOR_IR,
                "its consumers compute it in place of a load",
                when=lambda case: case.suits_its_consumers,
                lower=triton_gradients.inlined_in_consumers,
            ),
            Route(
                Choice.TILE_KERNEL,
                "it works out the bins over each position once, and uses them for several planes",
                lower=triton_gradients.dense,
            ),
        ],
    }
)


def why_aten(x: Tensor, other_sizes: Sequence[Any]) -> str | None:
    return ROUTES.reason(Operands(x, other_sizes))


def lower_forward(x: ir.TensorBox, bins: Sequence[sympy.Expr]) -> Any:
    node = V.graph.current_node
    kind = _kind(node)
    assert kind is not None
    case = Forward(x, pooled_axes(x.get_size(), bins), node, kind)
    # The layout decides between a loop and the portable form. For an evenly spaced average it matters only if the input
    # is not computed, and then the layout is fixed already.
    if case.fits_cpp_loop and not (kind is AvgPool and case.is_evenly_spaced):
        freeze_layout(x)
    elif case.target.has_tile_kernels and not (case.needs_no_bin_arithmetic or case.can_share_a_reduction):
        freeze_layout(x)  # It also decides between the two tile kernels.
    values, *indices = ROUTES.lower(case)
    return values if kind is AvgPool else (values, indices[0] if case.with_indices else None)


def lower_gradient(
    grad: ir.TensorBox, indices: ir.TensorBox | None, plane: Sequence[sympy.Expr], channels_last: bool
) -> ir.TensorBox:
    case = Gradient(grad, pooled_axes(plane, grad.get_size()[-len(plane) :]), indices, channels_last)
    if case.target.has_tile_kernels:
        triton_gradients.store_costly_gradient(case)
    return ROUTES.lower(case)


def _kind(node: fx.Node) -> type[Pool] | None:
    if node.target is torch.ops.inductor_ext.adaptive_avg_pool.default:
        return AvgPool
    if node.target is not torch.ops.inductor_ext.adaptive_max_pool.default:
        return None
    return MaxPoolWithIndices if second_result_is_read(node) else MaxPool


def _pools_of_the_same_input(case: Forward) -> Iterator[Forward]:
    """Yields the pools of the same input and rank that can be lowered now. ``case`` is among them."""
    for node in case.node.all_input_nodes[0].users:
        sizes: Any = node.args[1] if (kind := _kind(node)) else ()
        if node is case.node:
            yield case
        elif kind and len(sizes) == len(case.axes) and all(isinstance(each, int) and each > 0 for each in sizes):
            yield Forward(case.x, pooled_axes(case.x.get_size(), sizes), node, kind)
