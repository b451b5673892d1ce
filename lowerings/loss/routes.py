"""Who computes a loss and its gradient, and why."""

from torch._inductor import ir

from inductor_ext._core.decisions import Choice
from inductor_ext._core.nodes import storage_of
from inductor_ext.lowerings.common.routes import Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.loss import portable, triton
from inductor_ext.lowerings.loss.cases import GradientCase, LossCase

ROUTES = RouteTable(
    {
        LossCase: [
            without_tile_kernels(portable.cross_entropy),
            Route(
                Choice.TILE_KERNEL,
                "it reads the logits once, and stores only a few numbers for each row",
                lower=triton.cross_entropy,
            ),
        ],
        GradientCase: [
            without_tile_kernels(portable.gradient),
            Route(
                Choice.INDUCTOR_IR,
                "its expression is so large that Inductor has already given it a kernel",
                when=lambda case: not isinstance(storage_of(case.gradient), ir.Pointwise),
                lower=portable.gradient,
            ),
            Route(
                Choice.TILE_KERNEL,
                "it reads the logits once, and finds the numbers of each row only once",
                lower=triton.gradient,
            ),
        ],
    }
)
