"""Who computes an attention, and why."""

from typing import Any

import torch
from torch._inductor import ir

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.settings import wants_determinism
from inductor_ext.codegen.common.attention import Kind
from inductor_ext.codegen.triton.attention.plan import WIDEST_SUMS
from inductor_ext.lowerings.attention import portable, triton
from inductor_ext.lowerings.attention.cases import AttentionCase, KernelCase
from inductor_ext.lowerings.attention.cost import fusing_loses
from inductor_ext.lowerings.common.routes import Route, RouteTable

_FEWEST_FOR_VENDOR = 128  # With fewer queries or keys, the vendor's tiles are mostly empty.


def _suits_the_vendor(case: AttentionCase) -> bool:
    """Whether SDPA is the fastest way to compute ``case``, and its backward too keeps the meaning."""
    if case.target.has_tiled_products:  # The vendor's kernel would run on the CPU.
        return False
    # Without its math backend, SDPA raises an error for operands that no fused kernel takes.
    if not (case.plain and torch.backends.cuda.math_sdp_enabled()):
        return False
    # SDPA's backward is wrong for a row that a finite mask hides entirely, and on a GPU it adds with atomics.
    if case.is_training and (case.plain.mask or (wants_determinism() and not case.target.is_host)):
        return False
    if case.region.is_safe and not case.target.is_host:  # cuDNN does not promise zeros for a dead row.
        return False
    if not case.target.has_tile_kernels:
        return True
    if case.plain.mask or case.target.is_host:  # On a CPU, Triton stands for a GPU, whose SDPA we cannot call.
        return False
    is_long = min(case.queries, case.keys) >= _FEWEST_FOR_VENDOR and case.region.forward.dtype in HALF_DTYPES
    return is_long or not case.target.has_matrix_units


ROUTES = RouteTable(
    {
        # An attention to which none of these applies becomes our ops.
        AttentionCase: [
            Route(Choice.STOCK, "{case.obstacle}", when=lambda case: case.obstacle),
            Route(
                Choice.ATEN,
                "it is plain attention, which the vendor's fused SDPA computes fastest",
                when=lambda case: _suits_the_vendor(case) and case.vendor_call,
            ),
            Route(
                Choice.STOCK,
                "a fused kernel needs Triton and matrix units, which this target lacks",
                when=lambda case: not case.target.has_matrix_units,
            ),
            Route(
                Choice.STOCK,
                f"its heads have {{case.head_size}} features, and the kernel holds up to {WIDEST_SUMS}",
                when=lambda case: case.head_size > WIDEST_SUMS,
            ),
            Route(
                Choice.STOCK,
                "with {case.head_size} features in a head, the fused kernels would be slower than separate ones",
                when=lambda case: fusing_loses(case.region),
            ),
        ],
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
