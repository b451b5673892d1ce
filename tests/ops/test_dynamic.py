"""Symbolic sizes give right results, and compile few graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tests.support.harness import avg_pool, channels_last, evaluate, indexed_max_pool, max_pool, safe_softmax

# The sizes include multiples of the output size, sizes below it, and sizes far from the first.
SIZES = [(9, 14), (12, 12), (7, 10), (16, 21), (3, 11), (20, 2), (2, 2), (8, 9), (40, 33), (5, 70)]
SIZES += [(width + 1, height + 2) for height, width in SIZES]

FUNCTIONS = {
    "avg": lambda x: avg_pool(x, (4, 3)),
    "max": lambda x: indexed_max_pool(x, (4, 3)),
    "1d": lambda x: avg_pool(x[0], (3,)) + max_pool(x[1], (3,)),
    "3d": lambda x: avg_pool(x, (2, 4, 3)) + max_pool(x, (2, 4, 3)),
    "global": lambda x: avg_pool(x, (1, 1)) + max_pool(x, (1, 1)),
    "symbolic output": lambda x: avg_pool(x, (x.shape[2] // 2 + 1, x.shape[3] + 1)),
    "area resize": lambda x: F.interpolate(x, size=(6, 5), mode="area"),
    "softmax": lambda x: safe_softmax(x, -1) + safe_softmax(x, 2),
}


def graphs_for(target, fn, inputs, **kwargs):
    counters.clear()
    compiled = target.compile(fn, **kwargs)
    for x in inputs:
        target.compare(evaluate(compiled, target.place(x), grad=True), fn, (x,), grad=True)
    return counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(cpp="avg|softmax", interpreter="-max|symbolic")
def test_twenty_sizes_compile_at_most_three_graphs(target, name):
    assert graphs_for(target, FUNCTIONS[name], [torch.randn(2, 3, *size) for size in SIZES]) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avg", "max"])
@pytest.mark.sampled(cpp="avg", interpreter="avg")
def test_symbolic_batch_and_channels_last(target, name):
    inputs = [channels_last(torch.randn(batch, 8, 5 * batch, 6 * batch + 1)) for batch in (2, 3, 7)]
    assert graphs_for(target, FUNCTIONS[name], inputs, dynamic=True) == 1


@pytest.mark.parametrize("scale", [0.6, 1.5])
@pytest.mark.sampled(cpp="^$", interpreter="1.5")
def test_area_resize_by_a_factor(target, scale):
    inputs = [torch.randn(2, 3, *size) for size in [(6, 10), (8, 5), (25, 30)]]
    assert graphs_for(target, lambda x: F.interpolate(x, scale_factor=scale, mode="area"), inputs, dynamic=True) == 1


@pytest.mark.slow
def test_a_slice_of_a_strided_filter_that_training_saves_for_a_conv2d(cpp):
    def fn(x, weight, kernel):
        filtered = F.conv1d(F.pad(x, (2, 3)), weight, None, 160, 15, groups=8)
        return F.conv2d(filtered[..., : x.shape[-1]], kernel, padding=1)

    operands = torch.randn(5, 8, 16), torch.randn(8, 1, 31), torch.randn(3, 5, 3, 3)
    cpp.check(fn, *(each.double() for each in operands), grad=True, dynamic=True)


def test_rows_far_longer_than_the_first(target):
    inputs = [torch.randn(3, length) for length in (20, 5, 700, 4000)]
    assert graphs_for(target, lambda x: safe_softmax(x, -1), inputs, dynamic=True) == 1


def test_a_batch_that_depends_on_data(target):
    def fn(x, keep):
        chosen = x[keep]
        return avg_pool(chosen, (3, 4)), safe_softmax(chosen, -1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for keep in ([True, False, True], [False] * 3):
            target.check(fn, torch.randn(3, 2, 20, 27), torch.tensor(keep))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_size_that_scales_half_precision_values_is_not_rounded(any_target, dtype):
    def fn(x):
        return x * x.numel(), x / x.numel(), x / x.numel() ** 0.5

    x = (torch.rand(260, 261) / 2).to(dtype)
    outputs = any_target.run(fn, x, dynamic=True).outputs
    for got, exact in zip(outputs, fn(x.double()), strict=True):
        # A rounded size changes a large share of the results; the last bit of a float32 quotient changes very few.
        assert (got.cpu() != exact.to(dtype)).float().mean() < 0.01
