"""The fixed workloads. Each one builds a function to time, and a function that makes inputs for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.benchmarks.attention import Attention
from inductor_ext.benchmarks.lookups import LOOKUPS
from inductor_ext.benchmarks.rows import CrossEntropy, Softmax
from inductor_ext.benchmarks.windows import Depthwise, FixedPool, Resize, result_shape

aten = torch.ops.aten
bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

Case = tuple[Callable[..., Any], Callable[[], tuple[Tensor, ...]]]


@dataclass(frozen=True)
class Conv:
    channels: int | None  # This counts the output channels. It is None for a depthwise filter.
    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    kind: Callable[["Workload", torch.device], Case]
    shape: tuple[int, ...]
    dtype: torch.dtype
    out: tuple[int, ...] = ()
    dim: int = -1
    channels_last: bool = False
    conv: Conv | None = None
    dynamic: bool = False
    attention: Attention | None = None
    window: FixedPool | Resize | None = None
    depthwise: Depthwise | None = None
    rowwise: Softmax | CrossEntropy | None = None
    has_backward: bool = False  # If it is true, the last input is the output's gradient, and autograd runs too.

    def build(self, device: torch.device) -> Case:
        return self.kind(self, device)

    def shrunk(self, elements: int) -> "Workload":
        """Returns the workload with fewer planes or rows of the same size, so that it has about ``elements`` in all."""
        if self.attention:
            scores = self.shape[2] * (self.attention.keys or self.shape[2]) * self.attention.group
            batch = min(max(elements // scores, 1), self.shape[0])
            # Few CPUs multiply half-precision matrices at a usable speed.
            return replace(self, shape=(batch, self.attention.group, *self.shape[2:]), dtype=f32)
        if self.window or self.depthwise:
            result = result_shape(self.window, self.shape) if self.window else self.shape
            plane = max(math.prod(each[2:]) for each in (self.shape, result))
            channels = min(max(elements // plane, 1), self.shape[1])
            batch = min(max(elements // (plane * channels), 1), self.shape[0])
            return replace(self, shape=(batch, channels, *self.shape[2:]))
        shape = list(self.shape)
        elements //= self.rowwise.enlargement**2 if isinstance(self.rowwise, CrossEntropy) else 1
        fixed = len(self.out) if self.kind is not pyramid else 2
        for dim in range(len(shape) - max(fixed, 1)):
            if dim != self.dim % len(shape):
                shape[dim] = max(shape[dim] * elements // max(math.prod(shape), elements), min(shape[dim], 2))
        if self.conv and self.conv.channels:  # Here the output is the larger tensor.
            shape = [1, self.shape[1], min(self.shape[2], elements * self.conv.stride // self.conv.channels)]
        return replace(self, shape=tuple(shape))

    def random(self, device: torch.device, shape: Sequence[int] | None = None) -> Tensor:
        values = torch.randn(shape or self.shape, dtype=self.dtype, device=device)
        if self.channels_last and values.dim() == len(self.shape):
            return values.movedim(1, -1).contiguous().movedim(-1, 1)
        return values

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return (*self.shape[: -len(self.out)], *self.out)


def _pool(kind: str, w: Workload) -> Callable[..., Any]:
    return getattr(F, f"adaptive_{kind}_pool{len(w.out)}d")


def avg(w: Workload, device: torch.device) -> Case:
    pool = _pool("avg", w)
    return lambda x: pool(x, w.out), lambda: (w.random(device),)


def amax(w: Workload, device: torch.device) -> Case:
    pool = _pool("max", w)
    return lambda x: pool(x, w.out), lambda: (w.random(device),)


def argmax(w: Workload, device: torch.device) -> Case:
    pool = _pool("max", w)
    return lambda x: pool(x, w.out, return_indices=True), lambda: (w.random(device),)


def affine_relu_avg(w: Workload, device: torch.device) -> Case:
    per_channel = (w.shape[1], 1, 1)
    return (
        lambda x, scale, shift: _pool("avg", w)(F.relu(x * scale + shift), w.out),
        lambda: (w.random(device), w.random(device, per_channel), w.random(device, per_channel)),
    )


def pyramid(w: Workload, device: torch.device) -> Case:
    return lambda x: [F.adaptive_avg_pool2d(x, bins) for bins in w.out], lambda: (w.random(device),)


def avg_backward(w: Workload, device: torch.device) -> Case:
    backward, x = getattr(aten, f"_adaptive_avg_pool{len(w.out)}d_backward"), w.random(device)
    return lambda grad: backward(grad, x.to(grad.dtype)), lambda: (w.random(device, w.pooled_shape),)


def max_backward(w: Workload, device: torch.device) -> Case:
    backward, x = getattr(aten, f"adaptive_max_pool{len(w.out)}d_backward"), w.random(device)

    def inputs() -> tuple[Tensor, ...]:
        return w.random(device, w.pooled_shape), _pool("max", w)(w.random(device), w.out, return_indices=True)[1]

    return lambda grad, indices: backward(grad, x.to(grad.dtype), indices), inputs


def softmax(w: Workload, device: torch.device) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        scores = w.random(device)
        scores.transpose(w.dim, -1).select(-2, 1).fill_(-math.inf)
        return (scores,)

    return lambda scores: aten._safe_softmax(scores, w.dim), inputs


def masked_softmax(w: Workload, device: torch.device) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        visible = torch.rand(w.shape[0], 1, *w.shape[2:], device=device) > 0.2
        visible.select(2, 1).fill_(False)
        return w.random(device), visible

    return lambda scores, visible: aten._safe_softmax((scores * 0.125).masked_fill(~visible, -math.inf), -1), inputs


def conv1d(w: Workload, device: torch.device) -> Case:
    assert w.conv is not None
    geometry, groups = (w.conv.stride, w.conv.padding, w.conv.dilation), 1 if w.conv.channels else w.shape[1]
    size = (w.conv.channels or w.shape[1], w.shape[1] // groups, w.conv.taps)

    def inputs() -> tuple[Tensor, ...]:
        weight = w.random(device, size).contiguous() / math.sqrt(size[1] * size[2])
        return w.random(device), weight, w.random(device, size[:1])

    return lambda x, weight, bias: F.conv1d(x, weight, bias, *geometry, groups), inputs


def causal_conv_silu(w: Workload, device: torch.device) -> Case:
    conv, inputs = conv1d(w, device)
    return lambda x, weight, bias: F.silu(conv(x, weight, bias)[..., : x.shape[2]]), inputs


def causal_conv_of_tokens(w: Workload, device: torch.device) -> Case:
    """The input and the result are both ``(B, L, C)``, as between the linear layers of a language model."""
    conv, inputs = causal_conv_silu(w, device)

    def tokens() -> tuple[Tensor, ...]:
        x, *others = inputs()
        return x.mT, *others

    return lambda x, weight, bias: conv(x.mT, weight, bias).mT.contiguous(), tokens


def conv1d_training(w: Workload, device: torch.device) -> Case:
    """Computes the forward and all three gradients of a depthwise filter that keeps the length."""
    assert w.conv is not None
    conv, inputs = conv1d(w, device)
    geometry = [w.conv.stride], [w.conv.padding], [w.conv.dilation], False, [0], w.shape[1]

    def fn(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        return conv(x, weight, bias), *aten.convolution_backward(grad, x, weight, bias.shape, *geometry, [True] * 3)

    return fn, lambda: (w.random(device), *inputs())


def checked_gelu(w: Workload, device: torch.device) -> Case:
    def fn(x: Tensor) -> Tensor:
        torch._assert_async(x.isfinite().all(), "x holds inf or NaN")
        return F.gelu(x)

    return fn, lambda: (w.random(device),)


def looked_up(w: Workload, device: torch.device) -> Case:
    """The second word of the workload's name chooses the op."""
    lookup = LOOKUPS[w.name.split("_")[1]]
    return lookup.fn, lambda: (x := w.random(device), lookup.operand(x))


def written_out_attention(w: Workload, device: torch.device) -> Case:
    attention = w.attention
    assert attention is not None

    def inputs() -> tuple[Tensor, ...]:
        return *attention.inputs(w.shape, w.dtype, device), *[w.random(device)] * w.has_backward

    return attention.written_out, inputs


def windowed(w: Workload, device: torch.device) -> Case:
    assert w.window is not None
    shapes = [w.shape, *[result_shape(w.window, w.shape)] * w.has_backward]
    return w.window.__call__, lambda: tuple(w.random(device, shape) for shape in shapes)


def depthwise_filter(w: Workload, device: torch.device) -> Case:
    conv = w.depthwise
    assert conv is not None
    size = (w.shape[1] * conv.multiplier, 1, *conv.taps)
    result = result_shape(lambda x: conv(x, x.new_empty(size), None), w.shape)

    def inputs() -> tuple[Tensor, ...]:
        weight = w.random(device, size).contiguous() / math.sqrt(math.prod(conv.taps))
        grads = [w.random(device, result)] if w.has_backward else []
        return w.random(device), weight, w.random(device, size[:1]), *grads

    return conv.__call__, inputs


def depthwise_between_norms(w: Workload, device: torch.device) -> Case:
    """MobileNet's filter, with a batch norm and an activation on each side."""
    conv, inputs = depthwise_filter(w, device)

    def activated(x: Tensor, norm: Tensor) -> Tensor:
        return F.relu6(F.batch_norm(x, norm[0], norm[1], norm[2], norm[3]))

    def fn(x: Tensor, weight: Tensor, norms: Tensor) -> Tensor:
        return activated(conv(activated(x, norms[0]), weight, None), norms[1])

    return fn, lambda: (*inputs()[:2], w.random(device, (2, 4, w.shape[1])).abs() + 0.5)


def along_rows(w: Workload, device: torch.device) -> Case:
    op = w.rowwise
    assert op is not None

    def inputs() -> tuple[Tensor, ...]:
        x = w.random(device)
        return x, *op.other_inputs(x), *([op.output_gradient(x)] if w.has_backward else [])

    return op.__call__, inputs


def _rowwise(name: str, group: str, shape: tuple[int, ...], dtype: torch.dtype, op: Softmax | CrossEntropy) -> Workload:
    """A workload whose name ends in ``_train`` also runs the backward."""
    dim = op.dim if isinstance(op, Softmax) else 1
    return Workload(name, group, along_rows, shape, dtype, dim=dim, rowwise=op, has_backward=name.endswith("_train"))


def _depthwise(name: str, shape: tuple[int, ...], dtype: torch.dtype, conv: Depthwise, last: bool = False) -> Workload:
    """A workload whose name ends in ``_train`` also runs the backward."""
    row = Workload(name, DEPTHWISE, depthwise_filter, shape, dtype, channels_last=last, depthwise=conv)
    return replace(row, has_backward=name.endswith("_train"))


def _window(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, op: FixedPool | Resize, last: bool = False
) -> Workload:
    """A workload whose name ends in ``_train`` also runs the backward."""
    group, is_trained = FIXED_POOL if isinstance(op, FixedPool) else RESIZE, name.endswith("_train")
    return Workload(name, group, windowed, shape, dtype, channels_last=last, window=op, has_backward=is_trained)


def _attention(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, attention: Attention, is_also_trained: bool = True
) -> list[Workload]:
    row = Workload(f"attention_{name}", ATTENTION, written_out_attention, shape, dtype, attention=attention)
    return [row, *[replace(row, name=f"{row.name}_train", has_backward=True)] * is_also_trained]


POOL, BACKWARD, SOFTMAX, ASSERT = "pool", "pool backward", "softmax", "assert"
CONV, DENSE, TRAINING = "conv1d", "dense conv1d", "conv1d training"
ATTENTION, FIXED_POOL, RESIZE, INDEX = "attention", "fixed pool", "resize", "index"
DEPTHWISE, FUSED_DEPTHWISE = "depthwise", "fused depthwise"
AWKWARD_POOL, AWKWARD_CONV = "awkward pool", "awkward conv1d"
PLAIN_SOFTMAX, LOSS, ODD_SOFTMAX, OTHER_LOSS = "plain softmax", "loss", "odd softmax", "other loss"

WORKLOADS = [
    Workload("avg_vgg_448", POOL, avg, (128, 512, 14, 14), bf16, (7, 7)),
    Workload("avg_alexnet_odd", POOL, avg, (256, 256, 13, 13), bf16, (6, 6)),
    Workload("avg_global", POOL, avg, (256, 2048, 7, 7), bf16, (1, 1)),
    Workload("avg_psp_6", POOL, avg, (8, 2048, 65, 65), bf16, (6, 6)),
    Workload("avg_psp_3_nhwc", POOL, avg, (8, 2048, 65, 65), bf16, (3, 3), channels_last=True),
    Workload("avg_pvt_56", POOL, avg, (128, 64, 56, 56), f16, (7, 7)),
    Workload("avg_few_planes", POOL, avg, (2, 3, 1080, 1920), f32, (7, 7)),
    Workload("avg_area_resize", POOL, avg, (32, 3, 720, 1280), f32, (224, 224)),
    Workload("avg_tokens_nhwc", POOL, avg, (64, 1152, 27, 27), bf16, (12, 12), channels_last=True),
    Workload("avg_1d", POOL, avg, (64, 512, 1500), f16, (64,)),
    Workload("avg_3d", POOL, avg, (8, 512, 16, 28, 28), bf16, (4, 6, 6)),
    Workload("max_global", POOL, amax, (64, 256, 56, 56), bf16, (1, 1)),
    Workload("max_spp_6", POOL, amax, (32, 512, 40, 40), bf16, (6, 6)),
    Workload("max_idx_spp_6", POOL, argmax, (32, 512, 40, 40), bf16, (6, 6)),
    Workload("max_idx_7_nhwc", POOL, argmax, (32, 256, 55, 57), bf16, (7, 7), channels_last=True),
    Workload("max_idx_3d", POOL, argmax, (8, 256, 16, 28, 28), f16, (3, 5, 5)),
    Workload("avg_small_global", POOL, avg, (8, 2048, 7, 7), f16, (1, 1)),
    Workload("max_idx_small_global", POOL, argmax, (8, 2048, 7, 7), f16, (1, 1)),
    Workload("avg_small_spp", POOL, avg, (2, 128, 56, 56), f16, (6, 6)),
    Workload("max_idx_small_spp", POOL, argmax, (2, 128, 56, 56), f16, (6, 6)),
    Workload("avg_small_odd", POOL, avg, (2, 64, 55, 57), bf16, (7, 7)),
    Workload("max_idx_small_odd", POOL, argmax, (2, 64, 55, 57), bf16, (7, 7)),
    Workload("fused_bn_relu_avg", POOL, affine_relu_avg, (32, 512, 40, 40), bf16, (6, 6)),
    Workload("fused_pyramid", POOL, pyramid, (8, 2048, 65, 65), bf16, (1, 2, 3, 6)),
    Workload("avg_bwd_psp_6", BACKWARD, avg_backward, (8, 2048, 65, 65), bf16, (6, 6)),
    Workload("avg_bwd_3d", BACKWARD, avg_backward, (8, 512, 16, 28, 28), bf16, (4, 6, 6)),
    Workload("max_bwd_spp_6", BACKWARD, max_backward, (32, 512, 40, 40), bf16, (6, 6)),
    Workload("softmax_128", SOFTMAX, softmax, (256, 12, 128, 128), bf16),
    Workload("softmax_vit_197", SOFTMAX, softmax, (64, 12, 197, 197), bf16),
    Workload("softmax_512_f32", SOFTMAX, softmax, (16, 12, 512, 512), f32),
    Workload("softmax_1500", SOFTMAX, softmax, (4, 8, 1500, 1500), f16),
    Workload("softmax_4k", SOFTMAX, softmax, (1, 4, 4096, 4096), bf16),
    Workload("softmax_32k", SOFTMAX, softmax, (2048, 32768), bf16),
    Workload("softmax_decode_128k", SOFTMAX, softmax, (32, 131072), f32),
    Workload("softmax_dim1", SOFTMAX, softmax, (8, 150, 128, 128), f32, dim=1),
    Workload("fused_masked_softmax", SOFTMAX, masked_softmax, (4, 16, 2048, 2048), bf16),
    Workload("conv_mamba", CONV, causal_conv_silu, (8, 4096, 2048), bf16, conv=Conv(None, 4, padding=3)),
    Workload("conv_conformer", CONV, conv1d, (32, 512, 1000), f16, conv=Conv(None, 31, padding=15)),
    Workload("conv_tasnet_dilated", CONV, conv1d, (8, 512, 8000), f32, conv=Conv(None, 3, padding=16, dilation=16)),
    Workload("conv_wav2vec_stem", CONV, conv1d, (8, 1, 160000), f16, conv=Conv(512, 10, stride=5)),
    Workload("conv_whisper_dense", DENSE, conv1d, (16, 384, 3000), f16, conv=Conv(384, 3, stride=2, padding=1)),
    Workload("conv_train_conformer", TRAINING, conv1d_training, (32, 512, 1000), bf16, conv=Conv(None, 31, padding=15)),
    Workload("conv_train_short", TRAINING, conv1d_training, (8, 2048, 2048), bf16, conv=Conv(None, 3, padding=1)),
    Workload("assert_finite", ASSERT, checked_gelu, (8192, 8192), bf16),
    Workload("awkward_avg_enlarging", AWKWARD_POOL, avg, (64, 512, 7, 7), bf16, (24, 24)),
    Workload("awkward_avg_small_windows", AWKWARD_POOL, avg, (128, 512, 20, 20), bf16, (14, 14)),
    Workload("awkward_avg_bwd_nhwc", AWKWARD_POOL, avg_backward, (64, 768, 27, 27), bf16, (12, 12), channels_last=True),
    Workload("awkward_avg_symbolic_even", AWKWARD_POOL, avg, (128, 512, 14, 14), bf16, (7, 7), dynamic=True),
    Workload("awkward_avg_symbolic_small", AWKWARD_POOL, avg, (128, 512, 20, 20), bf16, (14, 14), dynamic=True),
    Workload("awkward_avg_bwd_symbolic", AWKWARD_POOL, avg_backward, (25, 512, 28, 49), f16, (14, 14), dynamic=True),
    Workload("awkward_conv_odd", AWKWARD_CONV, conv1d, (32, 512, 1501), bf16, conv=Conv(None, 7, padding=3)),
    Workload("awkward_conv_long_strided", AWKWARD_CONV, conv1d, (32, 512, 2001), bf16, conv=Conv(None, 31, 2, 15)),
    Workload(
        "awkward_conv_symbolic", AWKWARD_CONV, conv1d, (8, 2048, 2048), bf16, conv=Conv(None, 3, 1, 1), dynamic=True
    ),
    Workload(
        "awkward_conv_tokens",
        AWKWARD_CONV,
        causal_conv_of_tokens,
        (8, 2048, 4096),
        bf16,
        channels_last=True,
        conv=Conv(None, 4, padding=3),
    ),
    Workload("index_embedding", INDEX, looked_up, (32768, 1024), bf16),
    Workload("index_embedding_small", INDEX, looked_up, (64, 768), bf16),
    Workload("index_embedding_symbolic", INDEX, looked_up, (32768, 1024), bf16, dynamic=True),
    Workload("index_gather", INDEX, looked_up, (16384, 512), f32),
    Workload("index_columns", INDEX, looked_up, (8192, 2048), bf16),
    Workload("index_add", INDEX, looked_up, (65536, 256), f32),
    Workload("index_labels", INDEX, looked_up, (8192, 4096), f32),
    Workload("index_probabilities", INDEX, looked_up, (4096, 4096), f32),
    _window("fixed_max_resnet", (128, 64, 112, 112), bf16, FixedPool("max", 3, 2, 1), last=True),
    _window("fixed_max_resnet_train", (128, 64, 112, 112), bf16, FixedPool("max", 3, 2, 1), last=True),
    _window("fixed_max_resnet_nchw_train", (64, 64, 112, 112), bf16, FixedPool("max", 3, 2, 1)),
    _window("fixed_max_yolo5", (64, 512, 20, 20), f16, FixedPool("max", 5, 1, 2)),
    _window("fixed_max_yolo5_train", (64, 512, 20, 20), f16, FixedPool("max", 5, 1, 2)),
    _window("fixed_max_yolo13", (64, 512, 20, 20), f16, FixedPool("max", 13, 1, 6)),
    _window("fixed_max_i3d_train", (8, 192, 16, 28, 28), bf16, FixedPool("max", 3, 2, 1)),
    _window("fixed_avg_inception", (64, 288, 35, 35), bf16, FixedPool("avg", 3, 1, 1), last=True),
    _window("fixed_avg_inception_train", (64, 288, 35, 35), bf16, FixedPool("avg", 3, 1, 1), last=True),
    _window("fixed_avg_densenet_train", (64, 128, 56, 56), bf16, FixedPool("avg", 2, 2)),
    _window("fixed_avg_box31", (16, 8, 352, 352), f32, FixedPool("avg", 31, 1, 15)),
    _window("fixed_avg_trend25_train", (64, 512, 744), f32, FixedPool("avg", 25, 1)),
    _window("resize_bilinear_x2", (8, 256, 64, 128), bf16, Resize("bilinear", (128, 256))),
    _window("resize_bilinear_x2_train", (8, 256, 64, 128), bf16, Resize("bilinear", (128, 256))),
    _window(
        "resize_bilinear_x2_nhwc_train",
        (8, 256, 64, 64),
        bf16,
        Resize("bilinear", (128, 128), align_corners=True),
        last=True,
    ),
    _window("resize_bilinear_logits_x8_train", (8, 21, 65, 65), f32, Resize("bilinear", (513, 513))),
    _window("resize_bilinear_psp_train", (8, 512, 6, 6), bf16, Resize("bilinear", (64, 64))),
    _window("resize_bicubic_x2", (16, 64, 96, 96), f32, Resize("bicubic", (192, 192))),
    _window("resize_bicubic_x2_train", (16, 64, 96, 96), f32, Resize("bicubic", (192, 192))),
    _window("resize_nearest_x2_train", (8, 512, 64, 64), bf16, Resize("nearest", (128, 128)), last=True),
    _window("resize_trilinear_x2_train", (2, 32, 48, 48, 48), bf16, Resize("trilinear", (96, 96, 96))),
    _window("resize_antialias_down", (32, 3, 720, 1280), f32, Resize("bicubic", (224, 224), antialias=True)),
    _depthwise("dw_mobilenet3", (128, 144, 56, 56), bf16, Depthwise((3, 3)), last=True),
    _depthwise("dw_mobilenet3_train", (128, 144, 56, 56), bf16, Depthwise((3, 3)), last=True),
    _depthwise("dw_mobilenet3_s2_train", (128, 96, 112, 112), bf16, Depthwise((3, 3), stride=2), last=True),
    _depthwise("dw_efficientnet5_nchw", (128, 240, 28, 28), bf16, Depthwise((5, 5))),
    _depthwise("dw_efficientnet5_nchw_train", (128, 240, 28, 28), bf16, Depthwise((5, 5))),
    _depthwise("dw_convnext7", (128, 96, 56, 56), bf16, Depthwise((7, 7)), last=True),
    _depthwise("dw_convnext7_train", (128, 96, 56, 56), bf16, Depthwise((7, 7)), last=True),
    _depthwise("dw_convnext7_small_train", (128, 384, 14, 14), bf16, Depthwise((7, 7)), last=True),
    _depthwise("dw_aspp_dilated", (8, 2048, 64, 64), f16, Depthwise((3, 3), dilation=12), last=True),
    _depthwise("dw_replknet13_nchw", (64, 256, 28, 28), bf16, Depthwise((13, 13))),
    _depthwise("dw_x3d_train", (8, 108, 16, 28, 28), bf16, Depthwise((3, 3, 3))),
    replace(
        _depthwise("dw_fused_norms", (128, 144, 56, 56), bf16, Depthwise((3, 3)), last=True),
        group=FUSED_DEPTHWISE,
        kind=depthwise_between_norms,
    ),
    _rowwise("plain_softmax_197", PLAIN_SOFTMAX, (64, 12, 197, 197), bf16, Softmax("softmax")),
    _rowwise("plain_softmax_4k", PLAIN_SOFTMAX, (16384, 4096), bf16, Softmax("softmax")),
    _rowwise("plain_softmax_vocab", PLAIN_SOFTMAX, (256, 151936), f32, Softmax("softmax")),
    _rowwise("plain_softmax_577_train", PLAIN_SOFTMAX, (8, 12, 577, 577), bf16, Softmax("softmax")),
    _rowwise("safe_softmax_1500_train", PLAIN_SOFTMAX, (4, 8, 1500, 1500), bf16, Softmax("_safe_softmax")),
    _rowwise("log_softmax_32k_train", PLAIN_SOFTMAX, (2048, 32000), bf16, Softmax("log_softmax")),
    _rowwise("plain_softmax_odd_30k", ODD_SOFTMAX, (2048, 30001), bf16, Softmax("softmax")),
    _rowwise("plain_softmax_odd_50k", ODD_SOFTMAX, (2048, 50257), bf16, Softmax("softmax")),
    _rowwise("plain_softmax_middle", ODD_SOFTMAX, (64, 600, 1000), bf16, Softmax("softmax", dim=1)),
    _rowwise("plain_softmax_middle_odd", ODD_SOFTMAX, (256, 500, 197), bf16, Softmax("softmax", dim=1)),
    _rowwise("loss_gpt2_train", LOSS, (4096, 50257), bf16, CrossEntropy()),
    _rowwise("loss_llama3_train", LOSS, (2048, 128256), bf16, CrossEntropy()),
    _rowwise("loss_gemma_capped_train", LOSS, (1024, 256000), bf16, CrossEntropy(cap=30.0)),
    _rowwise("loss_smoothed_train", LOSS, (8192, 21841), bf16, CrossEntropy(smoothing=0.1)),
    _rowwise("loss_pixels_train", LOSS, (4, 150, 256, 256), bf16, CrossEntropy()),
    _rowwise("loss_qwen_eval", LOSS, (2048, 151936), bf16, CrossEntropy()),
    _rowwise("loss_soft_targets_train", OTHER_LOSS, (32768, 1000), bf16, CrossEntropy(has_probabilities=True)),
    _rowwise("loss_resized_train", OTHER_LOSS, (4, 150, 128, 128), bf16, CrossEntropy(enlargement=4)),
    *_attention("math_vit", (32, 12, 577, 64), bf16, Attention("math")),
    *_attention("math_causal_gqa", (2, 32, 2048, 128), bf16, Attention("math", group=4, is_causal=True)),
    *_attention("math_padded_f32", (16, 12, 512, 64), f32, Attention("padded math"), is_also_trained=False),
    *_attention("t5_bias", (16, 12, 512, 64), bf16, Attention("bias")),
    *_attention("gemma_cap", (2, 16, 2048, 128), bf16, Attention("cap", group=2, is_causal=True)),
    *_attention("sinks", (1, 64, 2048, 64), bf16, Attention("sinks", group=8, is_causal=True)),
    *_attention("swin_49", (2048, 6, 49, 32), f16, Attention("bias")),
    *_attention("alphafold", (256, 4, 256, 32), bf16, Attention("padded bias")),
    *_attention("sam", (2, 12, 4096, 64), bf16, Attention("split bias"), is_also_trained=False),
    *_attention("decode_cap", (16, 32, 1, 128), bf16, Attention("cap", 4, 8192, True), is_also_trained=False),
]
