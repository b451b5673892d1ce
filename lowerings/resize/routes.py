"""Who computes a resize or its gradient, and why."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.lowerings.common.routes import Route, RouteTable
from inductor_ext.lowerings.common.separable import routes as separable
from inductor_ext.lowerings.common.separable.cases import Separable, is_half_on_a_cpu
from inductor_ext.lowerings.resize.cases import Operands

_LONGEST_AXIS = 1 << 24


def _has_unfit_type(case: Operands) -> bool:
    return case.x.dtype not in FLOAT_DTYPES and not (case.x.dtype == torch.uint8 and case.method.is_nearest)


def _contradicts_factor(case: Operands) -> bool:
    """``F.interpolate`` never makes such a call, but ATen's ops take any size together with any factor."""
    return any(
        factor and isinstance(size, int) and not statically_known_true(resized == int(size * factor))
        for size, resized, factor in zip(case.plane, case.resized, case.method.factors)
    )


ROUTES = RouteTable(
    {
        # ATen answers the calls that are errors or have nothing to compute, which keeps its exact behaviour.
        Operands: [
            Route(Choice.ATEN, "eager rejects {case.x.dtype}, or resizes it in fixed point", when=_has_unfit_type),
            Route(
                Choice.ATEN,
                "the input or the output is empty",
                when=lambda case: any(guard_or_false(size <= 0) for size in (*case.x.shape, *case.plane, *case.resized)),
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
        Separable: separable.ROUTES,
    }
)
