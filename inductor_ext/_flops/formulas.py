"""The table of all FLOP formulas, with those of convolutions and of the ops that our families lower."""

import functools
import math
from collections.abc import Sequence

from torch._meta_registrations import pooling_output_shape

from inductor_ext._flops.cost import Arguments, Cost, Formula, for_each, named
from inductor_ext._flops.products import PRODUCTS


def _per_axis(values: Sequence[int], rank: int) -> Sequence[int]:
    return list(values) * rank if len(values) == 1 else values


def _convolution(args: Arguments, transposed: bool = False) -> Cost | None:
    """Every weight meets every position of the output, or, if it is transposed, of the input. Padding counts.

    Operands that do not fit are left uncounted, because a trace also holds the calls that failed.
    """
    x, weight = named(args, "input", "X", "self"), named(args, "weight", "W")
    rank = len(weight) - 2
    plane, batch = x[-rank:], math.prod(x[: -rank - 1])
    if "transposed" in args and x[-rank - 1] != (weight[0] if args["transposed"] else weight[1] * args["groups"]):
        return None
    stride, padding, dilation, extra = (
        _per_axis(args.get(name, [default]), rank)
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))
    )
    reach = [(taps - 1) * gap + 1 - 2 * pad for taps, gap, pad in zip(weight[2:], dilation, padding, strict=True)]
    if args.get("transposed", transposed):
        positions = math.prod(
            (size - 1) * step + span + more for size, step, span, more in zip(plane, stride, reach, extra)
        )
        channels = weight[0] * weight[1] * args.get("groups", 1) // max(x[-rank - 1], 1)
        return Cost(2 * batch * math.prod(plane) * math.prod(weight), batch * channels * positions)
    sides = [(size - span) // step + 1 for size, span, step in zip(plane, reach, stride, strict=True)]
    outputs = batch * math.prod(sides)
    return Cost(2 * outputs * math.prod(weight), outputs * weight[0]) if min(sides) >= 0 else None


def _convolution_backward(args: Arguments, transposed: bool = False) -> Cost:
    """The gradients of the input and of the weight each take the products of the forward once more."""
    x, weight, grad = named(args, "input", "self"), args["weight"], args["grad_output"]
    rank = len(weight) - 2
    sliding = x if args.get("transposed", transposed) else grad
    products = math.prod(sliding[: -rank - 1]) * math.prod(sliding[-rank:]) * math.prod(weight)
    wanted = args.get("output_mask", [True] * 3)
    sizes = math.prod(x), math.prod(weight), grad[-rank - 1]
    return Cost(2 * products * sum(wanted[:2]), sum(size for size, is_wanted in zip(sizes, wanted) if is_wanted))


def _time_major_convolution(args: Arguments) -> Cost:
    (length, batch, _), (taps, inputs, outputs) = args["self"], args["weight"]
    written = (length + 2 * args["pad"] - taps + 1) * batch * outputs
    return Cost(2 * written * taps * inputs, written)


def _softmax(args: Arguments) -> Cost:
    """Each element takes a comparison, a subtraction, an exponential, an addition, and a division or a subtraction."""
    return Cost(5 * math.prod(args["self"]), math.prod(args["self"]))


def _softmax_backward(args: Arguments) -> Cost:
    """Each element takes an addition, a subtraction, a product, and another product or an exponential."""
    return Cost(4 * math.prod(args["output"]), math.prod(args["output"]))


def _picked_loss(args: Arguments) -> Cost:
    """Each label takes a product with its weight and an addition. A reduction of 0 keeps a loss for each label."""
    labels = math.prod(args["target"])
    return Cost(2 * labels, 1 if args["reduction"] else labels)


def _picked_loss_backward(args: Arguments) -> Cost:
    """Each label takes a division by the total weight and a product with its own. The other results are zeros."""
    return Cost(2 * math.prod(args["target"]), math.prod(args["self"]))


def _window_elements(x: Sequence[int], bins: Sequence[int]) -> int:
    """Sums the sizes of all windows. Neighbouring bins share an element, except at ``gcd - 1`` of the borders."""
    along = (
        size + count - math.gcd(int(size), int(count)) if count else 0 for size, count in zip(x[-len(bins) :], bins)
    )
    return math.prod(x[: -len(bins)]) * math.prod(along)


def _pool(rank: int, has_indices: bool, args: Arguments) -> Cost:
    x, bins = args["self"], _per_axis(args["output_size"], rank)
    written = math.prod(x[:-rank]) * math.prod(bins)
    return Cost(_window_elements(x, bins), written, written * has_indices)


def _average_pool_backward(rank: int, args: Arguments) -> Cost:
    return Cost(_window_elements(args["self"], args["grad_output"][-rank:]), math.prod(args["self"]))


def _max_pool_backward(args: Arguments) -> Cost:
    return Cost(math.prod(args["grad_output"]), math.prod(args["self"]))


def _global_pool(args: Arguments) -> Cost | None:
    """Counts the mean into which ATen turns an average pool of output size one. Other means have no formula."""
    dims = list(args.get("dim") or ())
    if dims not in ([-1, -2], [-1, -2, -3]) or not args["keepdim"]:
        return None
    return _pool(len(dims), False, {**args, "output_size": [1]})


def _fixed_windows(rank: int, args: Arguments) -> tuple[int, int]:
    """Returns the number of a fixed pool's outputs, and that of the taps which do not lie in the padding."""
    x = args["self"]
    kernel, padding, dilation = (
        _per_axis(args.get(name, [1]), rank) for name in ("kernel_size", "padding", "dilation")
    )
    outputs = taps = math.prod(x[:-rank])
    for size, side, step, pad, gap in zip(
        x[-rank:], kernel, _per_axis(args["stride"] or kernel, rank), padding, dilation
    ):
        bins = pooling_output_shape(size, side, pad, step, gap, args["ceil_mode"])
        # Each tap is real for the outputs from the first that reaches the input to the last that has not left it.
        firsts = [tap * gap - pad for tap in range(side)]
        outputs *= bins
        taps *= sum(max(min(-((at - size) // step), bins) - max(-(at // step), 0), 0) for at in firsts)
    return outputs, taps


def _fixed_pool(rank: int, has_indices: bool, args: Arguments) -> Cost:
    outputs, taps = _fixed_windows(rank, args)
    return Cost(taps, outputs, outputs * has_indices)


def _fixed_average_backward(rank: int, args: Arguments) -> Cost:
    return Cost(_fixed_windows(rank, args)[1], math.prod(args["self"]))


def _resize(span: int, is_antialiased: bool, args: Arguments) -> Cost:
    """Each output takes a multiply-add for each tap of its window, which has ``span`` taps along each axis.

    A nearest resize only copies, and its gradient adds once for each output.
    """
    is_gradient, x = "input_size" in args, named(args, "input_size", "self", "input")
    resized = args["output_size"] or [int(size * scale) for size, scale in zip(x[2:], args["scale_factors"])]
    outputs = math.prod([*x[:2], *resized])
    sides = [max(-(-span * size // bins), span) if is_antialiased else span for size, bins in zip(x[2:], resized)]
    flops = 2 * math.prod(sides) if span > 1 else int(is_gradient)
    return Cost(flops * outputs, math.prod(x) if is_gradient else outputs)


def _added_at_indices(operand: str, args: Arguments) -> Cost:
    """Each element of ``operand`` is added to the result once."""
    is_gradient = "num_weights" in args
    written = args["num_weights"] * args["grad_output"][-1] if is_gradient else math.prod(args["self"])
    return Cost(math.prod(args[operand]), written)


CONVOLUTIONS = {
    **for_each(
        _convolution,
        """convolution _convolution convolution_overrideable cudnn_convolution cudnn_convolution_relu
        cudnn_convolution_add_relu miopen_convolution miopen_convolution_relu miopen_convolution_add_relu
        miopen_depthwise_convolution mkldnn_convolution mkldnn::_convolution_pointwise mkldnn::_convolution_pointwise_
        _mps_convolution _nnpack_spatial_convolution _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward
        slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d""",
    ),
    **for_each(
        functools.partial(_convolution, transposed=True),
        """cudnn_convolution_transpose miopen_convolution_transpose mkldnn::_convolution_transpose_pointwise
        _mps_convolution_transpose slow_conv_transpose2d slow_conv_transpose3d""",
    ),
    **for_each(
        _convolution_backward,
        "convolution_backward convolution_backward_overrideable mps_convolution_backward _slow_conv2d_backward",
    ),
    **for_each(functools.partial(_convolution_backward, transposed=True), "mps_convolution_transpose_backward"),
    **for_each(_time_major_convolution, "conv_tbc"),
}

_RESIZE_WINDOWS = {
    (1, False): """upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    (2, False): "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    (4, False): "upsample_bicubic2d",
    (2, True): "_upsample_bilinear2d_aa",
    (4, True): "_upsample_bicubic2d_aa",
}

RESIZES: dict[str, Formula] = {
    f"aten::{name}{suffix}": functools.partial(_resize, *window)
    for window, names in _RESIZE_WINDOWS.items()
    for name in names.split()
    for suffix in ("", "_backward")
}

FORMULAS: dict[str, Formula] = {
    **CONVOLUTIONS,
    **PRODUCTS,
    **RESIZES,
    **for_each(_softmax, "_safe_softmax _softmax _log_softmax"),
    **for_each(_softmax_backward, "_softmax_backward_data _log_softmax_backward_data"),
    **for_each(_picked_loss, "nll_loss_forward nll_loss2d_forward"),
    **for_each(_picked_loss_backward, "nll_loss_backward nll_loss2d_backward"),
    **for_each(functools.partial(_added_at_indices, "source"), "index_add index_add_"),
    **for_each(functools.partial(_added_at_indices, "index"), "scatter_add scatter_add_"),
    **for_each(functools.partial(_added_at_indices, "grad_output"), "embedding_dense_backward"),
    **for_each(functools.partial(_pool, 1, False), "adaptive_avg_pool1d"),
    **for_each(
        functools.partial(_pool, 2, False), "adaptive_avg_pool2d _adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d"
    ),
    **for_each(functools.partial(_pool, 3, False), "adaptive_avg_pool3d _adaptive_avg_pool3d"),
    **for_each(functools.partial(_pool, 2, True), "adaptive_max_pool2d"),
    **for_each(functools.partial(_pool, 3, True), "adaptive_max_pool3d"),
    **for_each(_global_pool, "mean"),
    **for_each(
        functools.partial(_average_pool_backward, 2),
        "_adaptive_avg_pool2d_backward mkldnn_adaptive_avg_pool2d_backward",
    ),
    **for_each(
        functools.partial(_average_pool_backward, 3), "_adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward"
    ),
    **for_each(_max_pool_backward, "adaptive_max_pool2d_backward adaptive_max_pool3d_backward"),
    **{f"aten::avg_pool{rank}d": functools.partial(_fixed_pool, rank, False) for rank in (2, 3)},
    **{f"aten::avg_pool{rank}d_backward": functools.partial(_fixed_average_backward, rank) for rank in (2, 3)},
    **{f"aten::max_pool{rank}d_with_indices": functools.partial(_fixed_pool, rank, True) for rank in (2, 3)},
    **for_each(_max_pool_backward, "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"),
    # On a CPU, this op has a kernel of its own for an input that needs no gradient.
    **for_each(functools.partial(_fixed_pool, 1, False), "max_pool1d"),
}
