"""Who computes a softmax or its gradient, and why."""

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.lowerings.common.graph_queries import feeds_reduction
from inductor_ext.lowerings.common.routes import Route, RouteTable, without_tile_kernels
from inductor_ext.lowerings.softmax import portable, triton
from inductor_ext.lowerings.softmax.cases import GradientCase, Neighbourhood, Operands, PlainCase, SoftmaxCase
from inductor_ext.lowerings.softmax.patterns import has_rows

_HOLDS_OR_SPLITS = "it keeps as much of each row in registers as fits, and splits rows that are too few to fill the GPU"
_SHARES_A_KERNEL = "as plain reductions it can share a kernel with the reduction that reads it"

ROUTES = RouteTable(
    {
        Operands: [
            Route(
                Choice.ATEN,
                "eager has no softmax from {case.x.dtype} to {case.dtype}",
                when=lambda case: case.dtype not in FLOAT_DTYPES or case.x.is_complex(),
            ),
            Route(Choice.ATEN, "the input is empty", when=lambda case: guard_or_false(case.x.numel() == 0)),
        ],
        SoftmaxCase: [
            without_tile_kernels(portable.softmax),
            Route(
                Choice.INDUCTOR_IR,
                "the input has one element, which needs no kernel of its own",
                when=lambda case: case.x.get_numel() == 1,
                lower=portable.softmax,
            ),
            Route(
                Choice.INDUCTOR_IR,
                _SHARES_A_KERNEL,
                when=lambda case: feeds_reduction(V.graph.current_node),
                lower=portable.softmax,
            ),
            Route(Choice.TILE_KERNEL, _HOLDS_OR_SPLITS, lower=triton.safe_softmax),
        ],
        # A plain softmax, a log-softmax or a gradient to which none of these applies becomes our op.
        Neighbourhood: [
            Route(
                Choice.STOCK,
                "its decomposition already gives the loops that suit this target",
                when=lambda case: not case.target.has_tile_kernels,
            ),
            Route(
                Choice.STOCK,
                "it has no rows of several elements",
                when=lambda case: not has_rows(case.result, case.dim),
            ),
            Route(Choice.STOCK, "it shares its sums with another op", when=lambda case: case.shares_steps),
            Route(Choice.STOCK, _SHARES_A_KERNEL, when=lambda case: case.is_reduced or case.meets_its_gradient),
            Route(
                Choice.STOCK,
                "its readers can compute it for themselves, so that it is never stored",
                when=lambda case: case.is_never_stored,
            ),
            Route(
                Choice.STOCK,
                "as plain reductions it can share a kernel with the reduction that comes before it",
                when=lambda case: case.follows_reduction,
            ),
            Route(
                Choice.STOCK,
                "its rows are short, and it can share a kernel with an operand that other ops read too",
                when=lambda case: case.stores_operand,
            ),
        ],
        PlainCase: [Route(Choice.TILE_KERNEL, _HOLDS_OR_SPLITS, lower=triton.plain_softmax)],
        GradientCase: [Route(Choice.TILE_KERNEL, _HOLDS_OR_SPLITS, lower=triton.gradient)],
    }
)


def why_aten(x: Tensor, dim: int, dtype: torch.dtype) -> str | None:
    return ROUTES.reason(Operands(x, dtype))


def lower(x: ir.TensorBox, dim: int, dtype: torch.dtype) -> ir.TensorBox:
    if not x.get_size():
        return stock.squeeze(lower(stock.unsqueeze(x, 0), 0, dtype))
    return ROUTES.lower(SoftmaxCase(x, dim % len(x.get_size()), dtype))


def lower_plain(is_log: bool, x: ir.TensorBox, dim: int, dtype: torch.dtype) -> list[ir.TensorBox]:
    return ROUTES.lower(PlainCase(x, dim, dtype, is_log))


def lower_gradient(
    is_log: bool, grad: ir.TensorBox, output: ir.TensorBox, dim: int, dtype: torch.dtype
) -> ir.TensorBox:
    return ROUTES.lower(GradientCase(grad, output, dim, dtype, is_log))
