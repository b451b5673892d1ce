"""What our depthwise ops mean, written with ATen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.lowerings.common.convolutions import padded
from inductor_ext.lowerings.common.memory_formats import memory_format

aten = torch.ops.aten

Sizes = Sequence[int]


def _unpadded(stride: Sizes, dilation: Sizes, transposed: bool, groups: int) -> tuple[Any, ...]:
    """Returns the last arguments of ATen's convolution, for one without padding."""
    return stride, [0] * len(stride), dilation, transposed, [0] * len(stride), groups


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plane: Sizes,
    stride: Sizes,
    before: Sizes,
    dilation: Sizes,
    channels_last: bool,
) -> Tensor:
    whole = padded(x, weight.shape[2:], stride, before, dilation, plane)
    result = aten.convolution(whole, weight, bias, *_unpadded(stride, dilation, False, x.shape[1]))
    return result.contiguous(memory_format=memory_format(channels_last, len(plane)))


def input_gradient(
    grad: Tensor,
    weight: Tensor,
    channels: int,
    plane: Sizes,
    stride: Sizes,
    before: Sizes,
    dilation: Sizes,
    channels_last: bool,
) -> Tensor:
    whole, ones = aten.convolution(grad, weight, None, *_unpadded(stride, dilation, True, channels)), [1] * len(plane)
    result = padded(whole, ones, ones, [-each for each in before], ones, plane)
    return result.contiguous(memory_format=memory_format(channels_last, len(plane)))


def weight_gradient(
    grad: Tensor, x: Tensor, taps: Sizes, stride: Sizes, before: Sizes, dilation: Sizes, channels_last: bool
) -> tuple[Tensor, Tensor]:
    whole, weight = padded(x, taps, stride, before, dilation, grad.shape[2:]), x.new_empty(grad.shape[1], 1, *taps)
    arguments = _unpadded(stride, dilation, False, x.shape[1])
    _, of_weight, of_bias = aten.convolution_backward(
        grad, whole, weight, grad.shape[1:2], *arguments, [False, True, True]
    )
    return of_weight.contiguous(), of_bias
