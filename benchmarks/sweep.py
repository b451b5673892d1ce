"""Draws random workloads of realistic shape, to measure cases for which nobody has tuned."""

import math
import random
from dataclasses import replace

import torch

from inductor_ext.benchmarks import workloads
from inductor_ext.benchmarks.rows import CrossEntropy, Softmax
from inductor_ext.benchmarks.windows import Depthwise, FixedPool, Resize, result_shape
from inductor_ext.benchmarks.workloads import DEPTHWISE, FIXED_POOL, RESIZE, Conv, Workload

_DTYPES = [torch.bfloat16] * 4 + [torch.float16] * 3 + [torch.float32] * 4 + [torch.float64]
_CHANNELS = [3, 24, 64, 80, 96, 160, 256, 320, 512, 768, 1024, 2048]


def sweep(count: int, seed: int) -> list[Workload]:
    """Draws ``count`` workloads, in turn from four kinds.

    The kinds are: an adaptive pool, a safe softmax or a conv1d; a fixed pool or a resize; a depthwise conv2d or conv3d;
    and a plain softmax, a log-softmax or a loss. With the same seed, a longer sweep starts with a shorter one.
    """
    draws = [random.Random(seed), *(random.Random(f"{kind} {seed}") for kind in ("windows", "depthwise", "rows"))]
    return [(_drawn, _window, _depthwise, _rowwise)[each % 4](draws[each % 4], each // 4) for each in range(count)]


def _drawn(draw: random.Random, number: int) -> Workload:
    dtype = draw.choice(_DTYPES)
    one = draw.choices([_pool, _softmax, _conv], weights=[6, 2, 2])[0](draw, dtype)
    return _with_a_batch(draw, one, math.prod(one.shape), number)


def _with_a_batch(
    draw: random.Random, one: Workload, elements: int, number: int, most_bytes: int = 256 << 20
) -> Workload:
    """Gives a batch and a full name to a workload whose largest tensor has ``elements`` for each member of a batch."""
    batch = max(round(_between(draw, 8 << 20, most_bytes) / (elements * one.dtype.itemsize)), 2)
    shape, is_dynamic = (batch, *one.shape), draw.random() < 0.2
    details = [f"out {_joined(one.out)}"] * bool(one.out) + ([f"taps {one.conv.taps}"] if one.conv else [])
    details += filter(None, (str(each) for each in (one.window, one.depthwise, one.rowwise) if each))
    details += ["train"] * one.has_backward
    details += ["last"] * one.channels_last + ["dynamic"] * is_dynamic
    name = " ".join([one.name, _joined(shape), str(one.dtype).removeprefix("torch."), *details, f"#{number}"])
    return replace(one, name=name, shape=shape, dynamic=is_dynamic)


def _joined(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _between(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _pool(draw: random.Random, dtype: torch.dtype) -> Workload:
    rank = draw.choice([1, 2, 2, 2, 2, 3])
    plane = [_between(draw, *{1: (50, 4000), 2: (7, 160), 3: (6, 40)}[rank]) for _ in range(rank)]
    bins = draw.choice([1, 2, 3, 4, 6, 7, 8, 14] if rank > 1 else [1, 8, 32, 50])
    out = tuple(min(bins, extent) for extent in plane)
    group, kinds = draw.choices(
        [
            (workloads.POOL, {"avg": workloads.avg, "max": workloads.amax, "max_idx": workloads.argmax}),
            (workloads.BACKWARD, {"avg_bwd": workloads.avg_backward, "max_bwd": workloads.max_backward}),
        ],
        weights=[3, 1 if rank > 1 else 0],
    )[0]
    name, kind = draw.choice(list(kinds.items()))
    last = rank == 2 and draw.random() < 0.4
    return Workload(name, group, kind, (draw.choice(_CHANNELS), *plane), dtype, out, channels_last=last)


def _softmax(draw: random.Random, dtype: torch.dtype) -> Workload:
    length = _between(draw, 32, 60000)
    length = -(-length // 64) * 64 if draw.random() < 0.5 else length
    shape = (draw.choice([4, 12, 16]), length, length) if length <= 2048 else (draw.choice([2, 8]), length)
    return Workload("softmax", workloads.SOFTMAX, workloads.softmax, shape, dtype)


def _conv(draw: random.Random, dtype: torch.dtype) -> Workload:
    taps, length = draw.choice([3, 4, 5, 7, 9, 15, 31]), _between(draw, 200, 8000)
    length = -(-length // 64) * 64 if draw.random() < 0.5 else length
    conv = Conv(None, taps, stride=draw.choice([1, 1, 1, 2]), padding=taps // 2)
    shape, last = (draw.choice(_CHANNELS[2:]), length), draw.random() < 0.4
    return Workload("conv", workloads.CONV, workloads.conv1d, shape, dtype, channels_last=last, conv=conv)


def _window(draw: random.Random, number: int) -> Workload:
    dtype, rank = draw.choice(_DTYPES), draw.choice([1, 2, 2, 2, 2, 2, 3])
    plane = [_between(draw, *{1: (50, 4000), 2: (10, 224), 3: (8, 48)}[rank]) for _ in range(rank)]
    plane = [-(-extent // 8) * 8 for extent in plane] if draw.random() < 0.5 else plane
    op = _fixed_pool(draw, plane) if draw.random() < 0.5 else _resize(draw, plane)
    pixels = max(math.prod(plane), math.prod(result_shape(op, (1, 1, *plane))))
    channels = draw.choice([each for each in _CHANNELS if each == 3 or each * pixels * dtype.itemsize <= 128 << 20])
    name, group = (f"fixed_{op.kind}", FIXED_POOL) if isinstance(op, FixedPool) else (f"resize_{op.mode}", RESIZE)
    one = Workload(name, group, workloads.windowed, (channels, *plane), dtype, window=op)
    one = replace(one, channels_last=rank > 1 and draw.random() < 0.4, has_backward=draw.random() < 0.5)
    return _with_a_batch(draw, one, channels * pixels, number)


def _depthwise(draw: random.Random, number: int) -> Workload:
    dtype, rank = draw.choice(_DTYPES), draw.choice([2] * 5 + [3])
    plane = [_between(draw, *{2: (7, 160), 3: (6, 40)}[rank]) for _ in range(rank)]
    plane = [-(-extent // 8) * 8 for extent in plane] if draw.random() < 0.5 else plane
    taps = [draw.choice([3, 3, 3, 5, 5, 7] + [3, 7, 9, 13, 21, 31] * (rank == 2))] * rank
    if draw.random() < 0.15:
        taps[draw.randrange(rank)] = 1
    stride = draw.choice([1] * 6 + [2, 2, 2, 4])
    dilation = draw.choice([1] * 8 + [2, 3, 6]) if stride == 1 and max(taps) <= 7 else 1
    conv = Depthwise(tuple(taps), stride, dilation, draw.choice([1] * 8 + [2, 4]))
    pixels = math.prod(plane) * conv.multiplier
    channels = draw.choice([each for each in _CHANNELS if each == 3 or each * pixels * dtype.itemsize <= 64 << 20])
    one = Workload("dw", DEPTHWISE, workloads.depthwise_filter, (channels, *plane), dtype, depthwise=conv)
    one = replace(one, channels_last=draw.random() < 0.5, has_backward=draw.random() < 0.5)
    return _with_a_batch(draw, one, channels * pixels, number)


def _rowwise(draw: random.Random, number: int) -> Workload:
    dtype, has_pixels = draw.choice(_DTYPES), draw.random() < 0.35
    length = _between(draw, 4, 1000) if has_pixels else _between(draw, 8, 200000)
    length = -(-length // 64) * 64 if length > 64 and draw.random() < 0.4 else length
    shape = (length, *[_between(draw, 12, 200)] * 2) if has_pixels else (length,)
    kind = draw.choice(["softmax", "softmax", "log_softmax", "loss", "loss", "loss"])
    enlargement = draw.choice([1, 1, 2, 4]) if has_pixels and kind == "loss" else 1
    loss = CrossEntropy(draw.choice([None] * 4 + [30.0]), draw.choice([0, 0, 0.1]), enlargement)
    group, op = (workloads.LOSS, loss) if kind == "loss" else (workloads.PLAIN_SOFTMAX, Softmax(kind, dim=1))
    one = Workload(f"plain_{kind}" if kind == "softmax" else kind, group, workloads.along_rows, shape, dtype, dim=1)
    one = replace(one, rowwise=op, channels_last=has_pixels and draw.random() < 0.25, has_backward=draw.random() < 0.6)
    return _with_a_batch(draw, one, math.prod(shape), number, most_bytes=(256 << 20) // enlargement**2)


def _fixed_pool(draw: random.Random, plane: list[int]) -> FixedPool:
    kind, sides = draw.choice(["avg", "max"]), [2, 2, 3, 3, 3, 4, 5] + [7, 8, 9, 13, 25] * (len(plane) < 3)
    kernel = draw.choice([side for side in sides if side <= min(plane)])
    stride, padding = draw.choice([1, 2, kernel]), draw.choice([0, (kernel - 1) // 2])
    return FixedPool(kind, kernel, stride, padding, draw.random() < 0.2, kind == "max" or draw.random() < 0.7)


def _resize(draw: random.Random, plane: list[int]) -> Resize:
    smooth = {1: ["linear"] * 3, 2: ["bilinear"] * 3 + ["bicubic"], 3: ["trilinear"] * 3}[len(plane)]
    mode = draw.choice(["nearest", "nearest-exact", *smooth])
    factor = draw.choice([2, 2, 2, 0.5, 3, draw.uniform(0.2, 0.9), draw.uniform(1.1, 3), *[4, 8] * (len(plane) < 3)])
    corners = draw.random() < 0.3 if mode in smooth else None
    antialias = mode in ("bilinear", "bicubic") and factor < 1 and draw.random() < 0.5
    if factor in (0.5, 2, 3, 4, 8) and draw.random() < 0.5:
        return Resize(mode, None, factor, corners, antialias)
    return Resize(mode, tuple(max(round(extent * factor), 2) for extent in plane), None, corners, antialias)
