"""Who computes a safe softmax, and why."""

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
from inductor_ext.lowerings.softmax.cases import Operands, SoftmaxCase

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
                "as plain reductions it can share a kernel with the reduction that reads it",
                when=lambda case: feeds_reduction(V.graph.current_node),
                lower=portable.softmax,
            ),
            Route(
                Choice.TILE_KERNEL,
                "it keeps as much of each row in registers as fits, and splits rows that are too few to fill the GPU",
                lower=triton.softmax,
            ),
        ],
    }
)


def why_aten(x: Tensor, dim: int, dtype: torch.dtype) -> str | None:
    return ROUTES.reason(Operands(x, dtype))


def lower(x: ir.TensorBox, dim: int, dtype: torch.dtype) -> ir.TensorBox:
    if not x.get_size():
        return stock.squeeze(lower(stock.unsqueeze(x, 0), 0, dtype))
    return ROUTES.lower(SoftmaxCase(x, dim % len(x.get_size()), dtype))
