"""Defines our ops for the calls that would go to the CPU's libraries, and puts them in the place of ATen's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.operator_schemas import normalize_function

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.products import attention, convolution, matrices
from inductor_ext.lowerings.products.routes import ROUTES, LibraryCall

aten = torch.ops.aten
_SDPA = aten._scaled_dot_product_flash_attention_for_cpu.default


def _eager_product(left: Tensor, right: Tensor, added: Tensor | None, beta: float, alpha: float) -> Tensor:
    if added is None:
        return left @ right
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(added, left, right, beta=beta, alpha=alpha)


def _eager_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, mask: Tensor | None, scale: Any) -> Any:
    return _SDPA(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)


matrix_product = define_op(
    "matrix_product(Tensor left, Tensor right, Tensor? added, float beta, float alpha) -> Tensor",
    eager=_eager_product,
    fake=_eager_product,
    lowering=matrices.lower,
)
dense_convolution = define_op(
    "dense_convolution(Tensor x, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation,"
    " bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
    eager=torch.convolution,
    fake=torch.convolution,
    lowering=convolution.lower,
)
unfused_attention = define_op(
    "unfused_attention(Tensor q, Tensor k, Tensor v, bool is_causal, Tensor? mask, float? scale) -> (Tensor, Tensor)",
    eager=_eager_attention,
    fake=_eager_attention,
    lowering=attention.lower,
)

# Each of these takes all the arguments of ATen's op, in the order of its schema, and returns our op with its own.
_REPLACEMENTS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys((aten.mm.default, aten.bmm.default), lambda left, right: (matrix_product, left, right, None, 0, 1)),
    **dict.fromkeys(
        (aten.addmm.default, aten.baddbmm.default),
        lambda added, left, right, beta, alpha: (matrix_product, left, right, added, beta, alpha),
    ),
    aten.convolution.default: lambda *args: (dense_convolution, *args),
    _SDPA: lambda q, k, v, dropout, *rest: (unfused_attention, q, k, v, *rest),
}


def take_library_calls(graph: fx.Graph) -> None:
    """Gives our op to each call that a route does not leave to the library."""
    for node in graph.nodes:
        if node.target in _REPLACEMENTS and target_of(node.all_input_nodes[0].meta["val"].device).has_tiled_products:
            named: Any = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
            op, *args = _REPLACEMENTS[node.target](*named.kwargs.values())
            if reason := ROUTES.reason(LibraryCall(node, is_attention=op is unfused_attention)):
                decisions.record_node(node, Choice.ATEN, reason)
            else:
                node.target, node.args, node.kwargs = op, tuple(args), {}
