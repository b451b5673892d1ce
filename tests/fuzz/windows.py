"""The steps that use fixed pools, resizes and depthwise filters."""

import math

import torch
import torch.nn.functional as F

from tests.fuzz.builder import Unfit
from tests.support.harness import channels_last

_FACTORS = (2.0, 1.0, 0.7, 1.5, 2.6, 0.3)
_WIDE_TYPES = (torch.float32, torch.float64)


def pool_rank(b, v):
    ranks = [rank for rank in (1, 2, 3) if v.rank - rank in (1, 2)]
    if not ranks:
        raise Unfit
    return b.pick(ranks[0], *ranks)


def _fixed_window(b, rank):
    """The kernel, stride and padding of a fixed pool."""
    kernel = [b.pick(1, 2, 2, 3, 3, 3, 4, 5, *[7, 8, 13, 70][: 7 - 2 * rank]) for _ in range(rank)]
    kernel = kernel[:1] * rank if b.chance(0.5) else kernel
    stride = b.pick(kernel, [1] * rank, [2] * rank, [b.pick(1, 2, 3, 5) for _ in kernel])
    return f"{kernel}, {stride}, {[b.pick(0, side // 2, min(side // 2, 1)) for side in kernel]}"


def average_pool(b, v):
    rank = pool_rank(b, v)
    divisor = b.pick(*[""] * 4, ", 3") if rank > 1 else ""
    return f"F.avg_pool{rank}d({v}, {_fixed_window(b, rank)}, {b.chance(0.3)}, {b.chance(0.6)}{divisor})"


def max_pool(b, v):
    rank = pool_rank(b, v)
    call = f"F.max_pool{rank}d({v}, {_fixed_window(b, rank)}, {b.pick(1, 1, 1, 2, 3)}, {b.chance(0.3)}"
    # With dilation, a window can miss the input altogether. Eager's index and gradient are then out of bounds.
    b.run(f"top, where = {call.replace(f'({v},', f'({v}.detach(),')}, True)")
    if any((each == -math.inf).any() for each in b.peek("top")):
        raise Unfit
    if b.chance(0.6):
        return f"{call})"
    b.run(f"top, where = {call}, return_indices=True)")
    b.let(b.pick("where", "where % 5"))
    return "top"


def resize(b, v):
    rank = v.rank - 2
    if rank not in (1, 2, 3):
        raise Unfit
    smooth = {1: ["linear"], 2: ["bilinear", "bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    mode = b.pick("nearest", "nearest-exact", *smooth, *smooth)
    sizes = [b.pick(1, 2, 7, 33, extent, 2 * extent, 2 * extent + 1, 4 * extent) for extent in v.examples[0].shape[2:]]
    factor = b.pick(
        *[None] * 5, *([each] * rank for each in (2, 2, 0.5, 4, 3, 0.25)), [b.pick(*_FACTORS) for _ in sizes]
    )
    relative = f"[{b.pick('2 * size', '2 * size - 1', '(size + 1) // 2')} for size in {v}.shape[2:]]"
    options = f"scale_factor={factor}" if factor else f"size={b.pick(sizes, relative)}"
    is_antialiased = mode in ("bilinear", "bicubic") and b.chance(0.3)
    options += f", align_corners={b.chance(0.4)}, antialias={is_antialiased}" if mode in smooth else ""
    result = b.let(f"F.interpolate({v}, {options}, mode={mode!r})")
    for before, after in zip(v.examples, result.examples):
        axes = zip(before.shape[2:], after.shape[2:], factor or [None] * rank)
        if mode not in smooth and any(_kernels_disagree(mode, *each) for each in axes):
            raise Unfit
        if is_antialiased and after.shape[-1] == 1:  # On a CPU, eager then gives every row the values of the first.
            raise Unfit
    return b.pick(*[result] * 4, f"torch.cat([{result}, {b.like(result, list)}], {b.pick(1, 1, 0, -1)})")


def depthwise(b, v):
    if v.rank == 3 and b.chance(0.7):  # These are tokens, viewed as an image with its channels last.
        v = b.let(f"{v}.mT.unflatten(2, ({b.pick(1, 2, 3, 4)}, -1))")
    if v.rank not in (3, 4, 5) or not (channels := v.fixed_size(int(v.rank > 3))):
        raise Unfit
    rank, outputs = max(v.rank - 2, 2), channels * b.pick(1, 1, 1, 1, 2, 3)

    def for_each_axis(*choices):
        return [b.pick(*choices)] * rank if b.chance(0.6) else [b.pick(*choices) for _ in range(rank)]

    taps = for_each_axis(1, 2, 3, 3, 3, 4, 5, *[5, 7, 7, 13, 31] * (rank == 2))
    stride, dilation = for_each_axis(*[1] * 7, 2, 2, 2, 3, 4, 9), for_each_axis(*[1] * 8, 2, 3, 12)
    reaches = [(count - 1) * gap for count, gap in zip(taps, dilation)]
    padding = [b.pick(0, 1, *[reach // 2] * 5, reach) for reach in reaches]
    for each in v.examples:
        plane = [size + 2 * pad for size, pad in zip(each.shape[-rank:], padding)]
        if math.prod([*each.shape[:-rank], *plane]) > 4 * b.most_elements:
            raise Unfit
    weight = b.like(v, lambda shape: [outputs, 1, *taps], scale=round(math.prod(taps) ** -0.5, 2))
    weight = b.pick(*[weight] * 4, f"{weight}.tanh()", f"{weight}.flip(2)")
    bias = b.like(v, lambda shape: [outputs]) if b.chance(0.5) else None
    pads = [b.pick(0, 1, 1, 2) for _ in range(2 * rank)]
    x = b.pick(
        *[v] * 5,
        f"F.pad({v}, {pads})",
        f"F.pad({v}, {pads})",
        f"F.pad({v}, {pads}, {b.pick('replicate', 'reflect')!r})",
    )
    return f"F.conv{rank}d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {channels})"


def _kernels_disagree(mode, size, resized, factor):
    """Whether eager's nearest pixels along an axis depend on the type or the kernel, so that there is no reference."""
    row = torch.arange(size).expand(1, 4, 2, size)
    image = channels_last(row.float())
    by_pixel = F.interpolate(image, None if factor else (2, resized), factor and (1, factor), mode)[:, :, 0]
    rows = [F.interpolate(row[:, :, 0].to(dtype), None if factor else resized, factor, mode) for dtype in _WIDE_TYPES]
    return any((each != by_pixel).any() for each in rows)
