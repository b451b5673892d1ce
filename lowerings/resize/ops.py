"""Defines our resize ops, and puts them in the place of ATen's while the graph is traced.

Torch decomposes most resizes above autograd, so their gradients would reach us as scatters. We take them over at that
point, and that is why these two ops, unlike our others, have gradient formulas.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._inductor.virtualized import V
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from inductor_ext._core import decisions
from inductor_ext._core.compat.resizes import TRACED_RESIZES
from inductor_ext._core.decisions import FAMILY_IS_DISABLED, Choice
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, Family, Probe, Stage, define_op
from inductor_ext.lowerings.common.memory_formats import empty_with_plane, has_channels_last
from inductor_ext.lowerings.common.separable import concat
from inductor_ext.lowerings.common.separable.routes import lower
from inductor_ext.lowerings.resize import cases
from inductor_ext.lowerings.resize.cases import Operands, Rivalry
from inductor_ext.lowerings.resize.modes import BACKWARD, FORWARD, Method
from inductor_ext.lowerings.resize.routes import ROUTES

_METHOD = "str mode, bool align_corners, float[] factors"


def _with_plane(x: Tensor, plane: Sequence[Any], *method: Any) -> Tensor:
    """A negative size counts as zero here, so that ATen is the one to reject it."""
    sizes = [max(each, 0) if isinstance(each, int) else each for each in plane]
    return empty_with_plane(x, sizes, has_channels_last(x, len(plane)))


def _laid_out(result: Tensor, operand: Tensor, plane: Sequence[int]) -> Tensor:
    """Gives ATen's result the strides that tracing has promised."""
    promised = _with_plane(operand, plane)
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _eager(x: Tensor, size: Sequence[int], *args: Any) -> Tensor:
    method = Method(*args)
    with no_python_dispatcher():  # That dispatcher would decompose ATen's op, and so come back to ours.
        return _laid_out(FORWARD[method.mode, method.rank](x, size, *method.for_aten()), x, size)


def _eager_gradient(grad: Tensor, plane: Sequence[int], *args: Any) -> Tensor:
    method = Method(*args)
    result = BACKWARD[method.mode, method.rank](grad, grad.shape[2:], [*grad.shape[:2], *plane], *method.for_aten())
    return _laid_out(result, grad, plane)


def _why_aten(x: Tensor, size: Sequence[Any], *args: Any) -> str | None:
    method = Method(*args)
    return ROUTES.reason(Operands(x, x.shape[2:], size, method)) or ROUTES.reason(Rivalry(x, method, False))


def _why_aten_for_gradient(grad: Tensor, plane: Sequence[Any], *args: Any) -> str | None:
    method = Method(*args)
    return ROUTES.reason(Operands(grad, plane, grad.shape[2:], method)) or ROUTES.reason(Rivalry(grad, method, True))


resize = define_op(
    f"resize(Tensor x, SymInt[] size, {_METHOD}) -> Tensor",
    eager=_eager,
    fake=_with_plane,
    lowering=lambda x, size, *args: lower(ROUTES, cases.forward(x, size, Method(*args)))[0],
    why_aten=_why_aten,
)
resize_backward = define_op(
    f"resize_backward(Tensor grad, SymInt[] plane, {_METHOD}) -> Tensor",
    eager=_eager_gradient,
    fake=_with_plane,
    lowering=lambda grad, plane, *args: lower(ROUTES, cases.gradient(grad, plane, Method(*args)))[0],
    why_aten=_why_aten_for_gradient,
)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.arguments = inputs[0].shape[2:], *inputs[2:]


def _transposed(op: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return op(grad, *ctx.arguments), *[None] * len(ctx.arguments)


for _op, _other in ((resize, resize_backward), (resize_backward, resize)):
    torch.library.register_autograd(_op, functools.partial(_transposed, _other), setup_context=_remember)


def _why_stock(x: Tensor, size: Sequence[Any], method: Method) -> str | None:
    if x.dim() != method.rank + 2 or len(size) != method.rank:
        return "the input or the output has a rank that eager rejects"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it runs under a torch.func transform or forward-mode AD, for which our op has no rules"
    if is_traceable_wrapper_subclass(x):
        return f"its input is a {type(x).__name__}, which does not know our op"
    return _why_aten(x, size, *method) if V.aot_compilation else None  # A package cannot call our ops.


def _above_autograd(is_disabled: bool, x: Tensor, size: Sequence[Any], *args: Any) -> Tensor | None:
    method = Method.of(*args)
    if reason := FAMILY_IS_DISABLED if is_disabled else _why_stock(x, size, method):
        if get_proxy_mode():  # The graph also runs once before it is traced, and that run should add no record.
            decisions.record(resize, x, Choice.STOCK, reason)
        return None
    return resize(x, size, *method)


def _intercept(is_disabled: bool) -> AbstractContextManager[None]:
    return TRACED_RESIZES.applied(functools.partial(_above_autograd, is_disabled))


def _antialiased(mode: str, rank: int, x: Tensor, size: Sequence[Any], *args: Any) -> Any:
    result = _above_autograd(False, x, size, *Method.from_aten(mode, rank, args))
    return LEAVE_TO_STOCK if result is None else result


def why_not_its_gradient(rank: int, grad: Tensor, resized: Sequence[Any], size: Sequence[Any]) -> str | None:
    fits = list(grad.shape) == [*size[:2], *resized] and len(size) == grad.dim() == rank + 2
    return None if fits else "the gradient does not fit the sizes"


def _gradient(mode: str, rank: int, grad: Tensor, resized: Sequence[Any], size: Sequence[Any], *args: Any) -> Any:
    if reason := why_not_its_gradient(rank, grad, resized, size):
        decisions.record(resize_backward, grad, Choice.ATEN, reason)
        return NotImplemented
    return resize_backward(grad, size[2:], *Method.from_aten(mode, rank, args))


def _bilinear_gradient(grad: Tensor) -> Tensor:
    return torch.ops.aten.upsample_bilinear2d_backward(grad, grad.shape[2:], [*grad.shape[:2], 5, 7], False)


FAMILY = Family(
    ops=[resize, resize_backward],
    probes={
        "bilinear resize": Probe(resize, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [(1, 2, 5, 8)]),
        "resize backward": Probe(resize_backward, _bilinear_gradient, [(1, 2, 9, 16)]),
    },
    helper_ops=[concat.cat_in_place],
    intercept=_intercept,
    decompositions={
        **{op: functools.partial(_antialiased, *key) for key, op in FORWARD.items() if "antialiased" in key[0]},
        **{op: functools.partial(_gradient, *key) for key, op in BACKWARD.items()},
    },
    recognisers={Stage.POST_GRAD: [functools.partial(concat.recognise, [resize, resize_backward])]},
)
