"""Who computes a resize or its gradient, and why."""

from dataclasses import replace

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from inductor_ext._core.compat.inlining import STAYS_INLINED
from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES, HALF_DTYPES
from inductor_ext.codegen.common.arithmetic import traced_hint
from inductor_ext.lowerings.common.memory_formats import has_channels_last
from inductor_ext.lowerings.common.routes import Route, RouteTable
from inductor_ext.lowerings.common.separable import portable, triton
from inductor_ext.lowerings.common.separable import routes as separable
from inductor_ext.lowerings.common.separable.cases import Separable, is_half_on_a_cpu
from inductor_ext.lowerings.resize.cases import Operands, Rivalry

_LONGEST_AXIS = 1 << 24
_MANY_CHANNELS = 32


def _has_unfit_type(case: Operands) -> bool:
    return case.x.dtype not in FLOAT_DTYPES and not (case.x.dtype == torch.uint8 and case.method.is_nearest)


def _contradicts_factor(case: Operands) -> bool:
    """``F.interpolate`` never makes such a call, but ATen's ops take any size together with any factor."""
    return any(
        factor and isinstance(size, int) and not statically_known_true(resized == int(size * factor))
        for size, resized, factor in zip(case.plane, case.resized, case.method.factors)
    )


def _is_vectorised_by_aten(case: Rivalry) -> bool:
    has_vectors = has_channels_last(case.x, case.method.rank) and traced_hint(case.x.shape[1]) >= _MANY_CHANNELS
    return has_vectors and case.method.mode != "cubic" and case.x.dtype not in HALF_DTYPES


def _from_planes(case: Separable) -> list[ir.TensorBox]:
    """Lowers a resize to an expression whose operand is planar, so that the loads of neighbouring pixels are close."""
    planar = range(len(case.x.get_size()))
    return portable.fold(replace(case, sources=[triton.along(source, planar) for source in case.sources]))


ROUTES = RouteTable(
    {
        # ATen answers the calls that are errors or have nothing to compute, which keeps its exact behaviour.
        Operands: [
            Route(Choice.ATEN, "eager rejects {case.x.dtype}, or resizes it in fixed point", when=_has_unfit_type),
            Route(
                Choice.ATEN,
                "the input or the output is empty",
                when=lambda case: any(
                    guard_or_false(size <= 0) for size in (*case.x.shape, *case.plane, *case.resized)
                ),
            ),
            Route(
                Choice.ATEN,
                "on a CPU, eager has no antialiased resize of {case.x.dtype}",
                when=lambda case: case.method.is_antialiased and is_half_on_a_cpu(case.x),
            ),
            Route(
                Choice.ATEN,
                "an axis has more than 2^24 elements, whose positions float32 cannot tell apart",
                when=lambda case: any(guard_or_false(size > _LONGEST_AXIS) for size in (*case.plane, *case.resized)),
            ),
            Route(Choice.ATEN, "the size of the output does not follow from its factor", when=_contradicts_factor),
        ],
        Rivalry: [
            Route(
                Choice.ATEN,
                "on a CPU, ATen's antialiased resize is faster than generated loops",
                when=lambda case: case.is_in_cpp and case.method.is_antialiased,
            ),
            Route(
                Choice.ATEN,
                "on a CPU, ATen's gradient with channels last is faster than generated loops, and repeats as exactly",
                when=lambda case: case.is_in_cpp and case.is_gradient and _is_vectorised_by_aten(case),
            ),
        ],
        Separable: [
            Route(
                Choice.INDUCTOR_IR,
                "only a loss reads it, whose kernels compute each element where they need it",
                when=lambda case: V.graph.current_node.meta.get(STAYS_INLINED),
                lower=_from_planes,
            ),
            *separable.ROUTES,
        ],
    }
)
