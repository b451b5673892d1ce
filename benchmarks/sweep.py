"""Draws random workloads of realistic shape, to measure cases for which nobody has tuned."""

import math
import random
from dataclasses import replace

import torch

from inductor_ext.benchmarks import workloads
from inductor_ext.benchmarks.workloads import Conv, Workload

_DTYPES = [torch.bfloat16] * 4 + [torch.float16] * 3 + [torch.float32] * 4 + [torch.float64]
_CHANNELS = [3, 24, 64, 80, 96, 160, 256, 320, 512, 768, 1024, 2048]


def sweep(count: int, seed: int) -> list[Workload]:
    """Draws ``count`` workloads. With the same seed, a longer sweep starts with the workloads of a shorter one."""
    draw = random.Random(seed)
    return [_drawn(draw, number) for number in range(count)]


def _drawn(draw: random.Random, number: int) -> Workload:
    dtype = draw.choice(_DTYPES)
    one = draw.choices([_pool, _softmax, _conv], weights=[6, 2, 2])[0](draw, dtype)
    batch = max(round(_between(draw, 8 << 20, 256 << 20) / (math.prod(one.shape) * dtype.itemsize)), 2)
    shape, is_dynamic = (batch, *one.shape), draw.random() < 0.2
    details = [f"out {_joined(one.out)}"] * bool(one.out) + ([f"taps {one.conv.taps}"] if one.conv else [])
    details += ["last"] * one.channels_last + ["dynamic"] * is_dynamic
    name = " ".join([one.name, _joined(shape), str(dtype).removeprefix("torch."), *details, f"#{number}"])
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
