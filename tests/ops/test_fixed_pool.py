"""``avg_pool`` and ``max_pool``, with their gradients."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import FLOATS, INF, channels_last, with_specials

# Each holds the size of the input, and the kernel, stride, padding and ceil_mode of the pool.
GEOMETRIES = {
    "resnet": ((2, 8, 12, 16), 3, 2, 1, False),
    "halving": ((2, 4, 8, 12), 2, 2, 0, False),
    "overhang": ((1, 3, 8, 10), 3, 2, 0, True),
    "odd": ((2, 3, 9, 11), (3, 2), (1, 3), (1, 1), True),
    "gaps": ((1, 2, 13, 14), 2, 5, 0, False),
    "overlapping": ((1, 2, 12, 12), 7, 1, 3, False),
    "wider_than_the_input": ((1, 2, 3, 4), 5, 1, 2, False),
    "tiles": ((2, 2, 15, 24), (7, 8), None, 0, False),
    "global": ((2, 4, 7, 7), 7, 1, 0, False),
    "one_tap": ((1, 2, 5, 7), 1, 2, 0, False),
    "unbatched": ((3, 6, 8), 3, 2, 1, False),
    "1d": ((2, 3, 40), 9, 1, 0, False),
    "1d_long": ((1, 2, 150), 71, 2, 30, True),
    "3d": ((1, 4, 5, 6, 8), 3, 2, 1, False),
    "3d_flat": ((1, 2, 4, 6, 7), (1, 3, 2), (1, 2, 2), (0, 1, 0), True),
}
SAMPLED = pytest.mark.sampled(cpp="resnet|odd|1d_long|3d_flat", sycl="resnet|overlapping")


def pool_of(kind, name):
    size, kernel, stride, padding, ceil_mode = GEOMETRIES[name]
    pool = getattr(F, f"{kind}_pool{int(name[0]) if name[0].isdigit() else 2}d")
    return size, lambda x, **options: pool(x, kernel, stride, padding, ceil_mode=ceil_mode, **options)


def both_layouts(x):
    return [x, channels_last(x)] if x.dim() > 3 else [x]


@SAMPLED
@pytest.mark.parametrize("name", GEOMETRIES)
def test_average(any_target, name):
    size, pool = pool_of("avg", name)
    x = with_specials(torch.randn(size) * 4, share=0.01)

    def fn(*inputs):
        return pool(inputs[0]), pool(inputs[-1], count_include_pad=False)

    any_target.check(fn, *both_layouts(x), grad=True)


@SAMPLED
@pytest.mark.parametrize("name", GEOMETRIES)
def test_maximum(any_target, name):
    size, pool = pool_of("max", name)
    x = with_specials(torch.randn(size) * 2, share=0.02)

    def fn(*inputs):
        return [pool(each, return_indices=True) for each in inputs], pool(inputs[0].detach() + 1)

    any_target.check(fn, *both_layouts(x), grad=True)
