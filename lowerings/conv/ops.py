"""Defines our conv1d ops, and puts them in the place of ATen's convolutions while the graph is traced.

Our ops take the padding on the left and the length of the output, so they can absorb the pads and slices around them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false, statically_known_true
from torch.nn.grad import conv1d_weight

from inductor_ext.codegen.common.windows import Filter
from inductor_ext.lowerings.common.convolutions import are_alike, is_left_to_stock, padded, sizes_fit
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, Family, Probe, Stage, define_op
from inductor_ext.lowerings.conv import library, routes
from inductor_ext.lowerings.conv.absorb import absorb_pads_and_slices
from inductor_ext.lowerings.conv.cases import TracedBackward, TracedForward

aten = torch.ops.aten


def _eager(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, left: int, dilation: int, length: int
) -> Tensor:
    whole = padded(x, weight.shape[2:], [stride], [left], [dilation], [length])
    return F.conv1d(whole, weight, bias, stride, 0, dilation, x.shape[1] // weight.shape[1]).contiguous()


def _eager_weight_gradient(
    grad: Tensor, x: Tensor, group_inputs: int, taps: int, stride: int, left: int, dilation: int
) -> tuple[Tensor, Tensor]:
    whole, size = padded(x, [taps], [stride], [left], [dilation], grad.shape[2:]), (grad.shape[1], group_inputs, taps)
    return conv1d_weight(whole, size, grad, stride, 0, dilation, x.shape[1] // group_inputs), grad.sum((0, 2))


conv1d = define_op(
    "conv1d(Tensor x, Tensor weight, Tensor? bias, int stride, int left, int dilation, SymInt length) -> Tensor",
    eager=_eager,
    fake=lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[0], rest[-1]),
    lowering=routes.lower_forward,
)
weight_gradient = define_op(
    "conv1d_weight_gradient(Tensor grad, Tensor x, int group_inputs, int taps, int stride, int left, int dilation)"
    " -> (Tensor, Tensor)",
    eager=_eager_weight_gradient,
    fake=lambda grad, x, inputs, taps, *rest: (x.new_empty(grad.shape[1], inputs, taps), x.new_empty(grad.shape[1])),
    lowering=routes.lower_weight_gradient,
)
# This op stands for a call that eager rejects. It counts as a side effect, because its result may be empty, and then
# nothing would read it.
rejected = define_op(
    "rejected_conv1d(Tensor x, Tensor weight, Tensor? bias, int stride, int padding, int dilation, int groups,"
    " SymInt length) -> Tensor",
    eager=lambda *args: F.conv1d(*args[:-1]),
    fake=lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[0], rest[-1]),
    lowering=lambda *args: None,
    why_aten=lambda *args: "eager rejects these arguments, and says why",
)
fx.node.has_side_effect(rejected)


def _filter(
    weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Filter:
    channels, inputs, taps = weight.shape
    return Filter(*map(guard_int, (taps, stride[0], padding[0], dilation[0], inputs, channels // groups)))


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    conv = _filter(weight, stride, padding, dilation, groups)
    span = x.shape[2] + 2 * conv.left - conv.dilation * (conv.taps - 1)
    length = (span - 1) // conv.stride + 1
    fits = are_alike(x, weight, bias) and sizes_fit(x, weight, bias, groups)
    if not transposed and (not fits or conv.left < 0 or guard_or_false(span <= 0)):
        return rejected(x, weight, bias, conv.stride, conv.left, conv.dilation, groups, torch.sym_max(length, 0))
    call = TracedForward(x, weight, bias, groups, transposed, conv, length)
    if routes.ROUTES.first(call) and library.suits_channels_last(x, weight, transposed, groups):
        return LEAVE_TO_STOCK  # A later pass takes it, and its lowering records the reason.
    if is_left_to_stock(routes.ROUTES, aten.convolution.default, call):
        return LEAVE_TO_STOCK
    return conv1d(x, weight, bias, conv.stride, conv.left, conv.dilation, length)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_size: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    conv = _filter(weight, stride, padding, dilation, groups)
    reverse = Filter(
        conv.taps, 1, conv.dilation * (conv.taps - 1) - conv.left, conv.dilation, conv.group_outputs, conv.group_inputs
    )
    filters = [conv, reverse] if wanted[0] else [conv]
    call = TracedBackward(x, weight, grad, groups, transposed, filters)
    if is_left_to_stock(routes.ROUTES, aten.convolution_backward.default, call):
        return LEAVE_TO_STOCK
    of_input = _input_gradient(grad, weight, reverse, conv.stride, x.shape[2]) if wanted[0] else None
    geometry = conv.group_inputs, conv.taps, conv.stride, conv.left, conv.dilation
    others = weight_gradient(grad, x, *geometry) if any(wanted[1:]) else (None, None)
    return of_input, *(each if is_wanted else None for each, is_wanted in zip(others, wanted[1:]))


def _input_gradient(grad: Tensor, weight: Tensor, reverse: Filter, stride: int, length: int) -> Tensor:
    """Convolves the gradient, with zeros inserted for the stride, with the mirrored and transposed filters."""
    if stride > 1 and not statically_known_true(grad.shape[2] == 1):
        grad = aten.constant_pad_nd(grad.unsqueeze(3), [0, stride - 1]).flatten(2)
    mirrored = weight.unflatten(0, (-1, reverse.group_inputs)).transpose(1, 2).flip(3).flatten(0, 1)
    return conv1d(grad, mirrored, None, 1, reverse.left, reverse.dilation, length)


def _is_1d(*args: Any) -> bool:
    return all(each.dim() == 3 for each in args[:2])


def _all_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    return aten.convolution_backward(grad, x, weight, [4], [1], [1], [1], False, [0], 4, [True] * 3)


_SIGNAL, _FILTERS = (2, 4, 40), (4, 1, 3)

FAMILY = Family(
    ops=[conv1d, weight_gradient],
    probes={
        "depthwise conv1d": Probe(conv1d, lambda x, w: F.conv1d(x, w, padding=1, groups=4), [_SIGNAL, _FILTERS]),
        "conv1d backward": Probe(weight_gradient, _all_gradients, [_SIGNAL, _SIGNAL, _FILTERS]),
    },
    helper_ops=[rejected, library.library_conv1d],
    decompositions={aten.convolution.default: _forward, aten.convolution_backward.default: _backward},
    claims=_is_1d,
    passes={
        Stage.EARLY_JOINT: library.mark_differentiated,
        Stage.JOINT: functools.partial(absorb_pads_and_slices, conv1d, weight_gradient),
        Stage.POST_GRAD: library.give_channels_last,
    },
)
