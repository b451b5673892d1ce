"""Who computes a fixed pool or its gradient, and why."""

from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.lowerings.common.routes import Route, RouteTable
from inductor_ext.lowerings.common.separable import portable
from inductor_ext.lowerings.common.separable import routes as separable
from inductor_ext.lowerings.common.separable.cases import Separable, is_half_on_a_cpu
from inductor_ext.lowerings.pool.fixed import indices, tiles
from inductor_ext.lowerings.pool.fixed.cases import Forward, MaxGradient, Operands

ROUTES = RouteTable(
    {
        # ATen answers the calls that are errors or have nothing to compute, which keeps its exact behaviour.
        Operands: [
            Route(
                Choice.ATEN,
                "{case.x.dtype} is not a floating-point type",
                when=lambda case: case.x.dtype not in FLOAT_DTYPES,
            ),
            Route(
                Choice.ATEN,
                "the input is empty",
                when=lambda case: any(guard_or_false(size <= 0) for size in case.x.shape),
            ),
            Route(Choice.ATEN, "eager rejects a divisor of zero", when=lambda case: case.divisor_override == 0),
            Route(
                Choice.ATEN,
                "on a CPU, eager has no 3-d average of {case.x.dtype}",
                when=lambda case: case.is_average and case.geometry.rank == 3 and is_half_on_a_cpu(case.x),
            ),
        ],
        Forward: [
            Route(
                Choice.INDUCTOR_IR,
                "its large windows lie in short, aligned rows, which Inductor's own reduction reads in whole vectors",
                when=lambda case: case.target.has_tile_kernels and case.has_large_tiles and case.has_short_aligned_rows,
                lower=tiles.reduction,
            ),
            Route(
                Choice.TILE_KERNEL,
                "its windows are large and do not overlap, so several threads share each, as in an adaptive pool",
                when=lambda case: case.target.has_tile_kernels and case.has_large_tiles,
                lower=tiles.pool,
            ),
            Route(
                Choice.INDUCTOR_IR,
                "its small windows share no input and fit no vector, so Inductor's own kernel is as fast",
                when=lambda case: case.target.has_tile_kernels and case.has_small_odd_tiles,
                lower=portable.fold,
            ),
            *separable.ROUTES,
        ],
        MaxGradient: [
            Route(
                Choice.CPP_LOOP,
                "on a CPU, our loop's scatter is faster than a gather, and repeats as exactly",
                when=lambda case: is_worth_a_loop(case.target, case.result_size),
                lower=indices.scattered,
            ),
            Route(
                Choice.INDUCTOR_IR,
                "its indices come from outside the graph, so each element compares those of all windows over it",
                when=lambda case: case.has_foreign_indices,
                lower=indices.gathered,
            ),
            *separable.ROUTES,
        ],
        Separable: separable.ROUTES,
    }
)
