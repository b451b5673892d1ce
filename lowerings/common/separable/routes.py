"""The routes that end the table of every op on separable windows."""

from torch._inductor import ir

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.windows.resampling import Resampling
from inductor_ext.lowerings.common.ir_builders import UNROLL_LIMIT
from inductor_ext.lowerings.common.layouts import freeze_layout, memory_strides
from inductor_ext.lowerings.common.routes import Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.common.separable import portable, triton
from inductor_ext.lowerings.common.separable.cases import Separable


def _has_only_wide_irregular_rows(case: Separable) -> bool:
    """Whether it is a resize of contiguous rows with up to two taps, no period, and elements of four bytes or more."""
    last = case.windows.get(len(case.x.get_size()) - 1)
    is_irregular = isinstance(last, Resampling) and last.is_static and not last.period
    return is_irregular and case.taps <= 2 and case.dtypes[0].itemsize >= 4 and memory_strides(case.x)[-1] == 1


ROUTES = [
    Route(Choice.INDUCTOR_IR, "it leaves every axis as it is", lambda case: not case.windows, portable.fold),
    without_tile_kernels(portable.fold),
    Route(
        Choice.INDUCTOR_IR,
        "each output is one of the inputs, which its consumers load for themselves",
        when=lambda case: case.is_a_selection and case.suits_its_consumers,
        lower=portable.fold,
    ),
    Route(
        Choice.INDUCTOR_IR,
        "its windows are small, and Inductor's own kernel also changes the layout to the one that eager gives",
        when=lambda case: case.taps <= UNROLL_LIMIT and triton.needs_a_transposed_copy(case),
        lower=portable.fold,
    ),
    Route(
        Choice.INDUCTOR_IR,
        "no two outputs read alike, so Inductor's own kernel is as fast, and it stores whole vectors",
        when=_has_only_wide_irregular_rows,
        lower=portable.fold,
    ),
    Route(
        Choice.TILE_KERNEL,
        "each thread loads a patch of the input once, and combines it one axis after the other",
        lower=triton.fold,
    ),
]


def lower(table: RouteTable, case: Separable) -> list[ir.TensorBox]:
    """Lowers ``case`` by a family's ``table``. For Triton the routes ask for the operand's layout, so it is frozen."""
    if case.target.has_tile_kernels:
        freeze_layout(case.x)
    return table.lower(case)
