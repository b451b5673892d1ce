"""Defines our depthwise ops, and puts them in the place of ATen's convolutions while the graph is traced.

As for conv1d, our ops take the padding before each axis and the size of the result, so they can absorb the pads around
them. They are also told whether eager's result has its channels last.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false

from inductor_ext.lowerings.common.convolutions import is_left_to_stock
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, Family, Probe, Stage, define_op
from inductor_ext.lowerings.common.memory_formats import empty_with_plane, has_channels_last
from inductor_ext.lowerings.depthwise import eager, routes
from inductor_ext.lowerings.depthwise.absorb import absorb_pads, keep_producers_inlined
from inductor_ext.lowerings.depthwise.cases import TracedFilter

aten = torch.ops.aten

_GEOMETRY = "int[] stride, int[] before, int[] dilation, bool channels_last"


def _empty(x: Tensor, channels: int, plane: Sequence[Any], channels_last: bool) -> Tensor:
    return empty_with_plane(x.new_empty(x.shape[0], channels, *plane), plane, channels_last)


depthwise = define_op(
    f"depthwise(Tensor x, Tensor weight, Tensor? bias, SymInt[] plane, {_GEOMETRY}) -> Tensor",
    eager=eager.forward,
    fake=lambda x, weight, bias, plane, *rest: _empty(x, weight.shape[0], plane, rest[-1]),
    lowering=routes.lower_forward,
)
input_gradient = define_op(
    f"depthwise_input_gradient(Tensor grad, Tensor weight, int channels, SymInt[] plane, {_GEOMETRY}) -> Tensor",
    eager=eager.input_gradient,
    fake=lambda grad, weight, channels, plane, *rest: _empty(grad, channels, plane, rest[-1]),
    lowering=routes.lower_input_gradient,
)
weight_gradient = define_op(
    f"depthwise_weight_gradient(Tensor grad, Tensor x, int[] taps, {_GEOMETRY}) -> (Tensor, Tensor)",
    eager=eager.weight_gradient,
    fake=lambda grad, x, taps, *rest: (x.new_empty(grad.shape[1], 1, *taps), x.new_empty(grad.shape[1])),
    lowering=routes.lower_weight_gradient,
)


def _traced(x: Tensor, weight: Tensor, other: Tensor | None, bias: Tensor | None, *args: Any) -> TracedFilter:
    """Describes a call for the routes. ``args`` are those of ATen's convolution, from the stride to the groups."""
    rank, (transposed, _, groups) = x.dim() - 2, args[3:]
    stride, padding, dilation = ([guard_int(each) for each in values] * (rank // len(values)) for values in args[:3])
    return TracedFilter(x, weight, other, guard_int(groups), transposed, bias, stride, padding, dilation)


def _gives_channels_last(op: Any, *args: Any) -> bool:
    """Asks ATen's ``op`` for the layout of its first result, which depends on the library that eager would call."""
    with disable_proxy_modes_tracing():
        result = op(*args)
        first = result if isinstance(result, Tensor) else result[0]
        return has_channels_last(first, first.dim() - 2)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    call = _traced(x, weight, bias, bias, *args)
    if is_left_to_stock(routes.ROUTES, aten.convolution.default, call):
        return LEAVE_TO_STOCK
    channels_last = _gives_channels_last(aten.convolution.default, x, weight, bias, *args)
    return depthwise(x, weight, bias, call.plane, call.stride, call.padding, call.dilation, channels_last)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, *args: Any) -> Any:
    call, wanted = _traced(x, weight, grad, None, *args[:-1]), args[-1]
    if is_left_to_stock(routes.ROUTES, aten.convolution_backward.default, call):
        return LEAVE_TO_STOCK
    of_input = [True, False, False]
    channels_last = _gives_channels_last(aten.convolution_backward.default, grad, x, weight, None, *args[:-1], of_input)
    geometry = call.stride, call.padding, call.dilation, channels_last
    first = input_gradient(grad, weight, call.groups, x.shape[2:], *geometry) if wanted[0] else None
    others = weight_gradient(grad, x, call.taps, *geometry) if any(wanted[1:]) else (None, None)
    return first, *(each if is_wanted else None for each, is_wanted in zip(others, wanted[1:]))


def _is_depthwise(*args: Any) -> bool:
    """Whether each filter of a conv2d or conv3d reads one channel. The arguments of a backward end in a list."""
    x, weight = args[1:3] if isinstance(args[-1], (list, tuple)) else args[:2]
    return x.dim() == weight.dim() in (4, 5) and guard_or_false(weight.shape[1] == 1)


def _gradients(wanted: list[bool], grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    results = aten.convolution_backward(grad, x, weight, [4], [1, 1], [1, 1], [1, 1], False, [0, 0], 4, wanted)
    return [each for each, is_wanted in zip(results, wanted) if is_wanted]


_IMAGE, _FILTERS = (2, 4, 6, 8), (4, 1, 3, 3)

FAMILY = Family(
    ops=[depthwise, input_gradient, weight_gradient],
    probes={
        "depthwise conv2d": Probe(depthwise, lambda x, w: F.conv2d(x, w, padding=1, groups=4), [_IMAGE, _FILTERS]),
        "depthwise input gradient": Probe(
            input_gradient, functools.partial(_gradients, [True, False, False]), [_IMAGE, _IMAGE, _FILTERS]
        ),
        "depthwise weight gradient": Probe(
            weight_gradient, functools.partial(_gradients, [False, True, True]), [_IMAGE, _IMAGE, _FILTERS]
        ),
    },
    decompositions={aten.convolution.default: _forward, aten.convolution_backward.default: _backward},
    claims=_is_depthwise,
    passes={
        Stage.JOINT: functools.partial(absorb_pads, depthwise, input_gradient, weight_gradient),
        Stage.POST_GRAD: functools.partial(keep_producers_inlined, depthwise),
    },
)
