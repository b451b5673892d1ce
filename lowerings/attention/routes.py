"""Who computes an attention, and why."""

from typing import Any

from torch._inductor import ir

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.attention import Kind
from inductor_ext.lowerings.attention import portable, triton
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.common.routes import Route, RouteTable

ROUTES = RouteTable(
    {
        KernelCase: [
            Route(
                Choice.TILE_KERNEL,
                "one kernel computes both products and all between them, and keeps the scores in registers",
                when=lambda case: case.work.kind is Kind.FORWARD,
                lower=triton.forward,
            ),
            Route(
                Choice.INDUCTOR_IR,
                "this gradient follows from a few numbers for each query",
                when=lambda case: case.work.kind is Kind.POINTWISE,
                lower=portable.pointwise,
            ),
            Route(
                Choice.TILE_KERNEL,
                "the kernel for the {case.work.kind.value} computes the scores again, and needs no atomics",
                lower=triton.gradients,
            ),
        ],
    }
)


def lower(*args: Any) -> list[ir.TensorBox]:
    return ROUTES.lower(KernelCase.of(*args))
