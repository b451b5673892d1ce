"""The routes that end the table of every op on separable windows."""

from inductor_ext._core.decisions import Choice
from inductor_ext.lowerings.common.routes import Route, without_tile_kernels
from inductor_ext.lowerings.common.separable import portable, triton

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
        Choice.TILE_KERNEL,
        "each thread loads a patch of the input once, and combines it one axis after the other",
        lower=triton.fold,
    ),
]
