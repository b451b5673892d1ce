"""Every spelling of a global pool gets the kernel of ``adaptive_avg_pool2d(x, 1)``."""

import re

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from tests.support import sm90
from tests.support.harness import channels_last

SPELLINGS = [
    lambda x: x.mean((2, 3), keepdim=True),
    lambda x: x.mean((2, 3)),
    lambda x: torch.mean(x, dim=[-2, -1]),
    lambda x: x.mean([3, -2], keepdim=True, dtype=x.dtype),
    lambda x: x.flatten(2).mean(-1),
    lambda x: x.view(x.size(0), x.size(1), -1).mean(2, keepdim=True),
    lambda x: x.mean(3).mean(2),
    lambda x: x.mean(2, keepdim=True).mean(3, keepdim=True),
    lambda x: x.mean(2).mean(2),
    lambda x: x.permute(0, 2, 3, 1).mean((1, 2)),
]


def bodies(run):
    return {re.sub(r"(?s).*# inductor_ext:", "", source) for source in sm90.tile_kernels(run.code)}


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["dense", "nhwc"])
def test_each_spelling_gets_the_same_kernel(triton, layout):
    inputs = [layout(torch.randn(2, 8, 9, 11)) for _ in SPELLINGS]
    run = triton.check(lambda *inputs: [spell(x) for spell, x in zip(SPELLINGS, inputs)], *inputs)
    assert run.kernels == [len(SPELLINGS)]
    assert bodies(run) == bodies(triton.run(lambda x: F.adaptive_avg_pool2d(x, 1), inputs[0]))
    assert "triton_per" not in run.code
    assert "triton_red" not in run.code


def test_a_chain_of_folds_may_keep_some_of_its_axes(target):
    def fn(image, volume, other_volume):
        return (
            image.amax(2, keepdim=True).amax(-1).amax(-1),
            volume.mean(2, keepdim=True).mean(4).mean(2),
            other_volume.mean(2, keepdim=True).mean(3).mean(3),
        )

    run = target.check(fn, torch.randn(2, 3, 9, 11), torch.randn(2, 3, 4, 5, 6), torch.randn(2, 3, 4, 5, 6))
    if target.name == "triton":  # The second chain leaves one axis of its volume unreduced.
        assert sorted(run.tile_kernels) == ["adaptive_avg_pool", "adaptive_max_pool"]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_squeeze_and_excite_with_maxima_and_volumes(target, dynamic):
    def fn(x, weight, volume):
        gate = (x.mean((2, 3)) + x.amax((2, 3))) @ weight
        return x * gate.sigmoid()[..., None, None], volume.mean((2, 3, 4)), volume.amax((1, 2, 3), keepdim=True)

    args = torch.randn(2, 8, 9, 11), torch.randn(8, 8), torch.randn(2, 3, 4, 5, 6)
    run = target.check(fn, *args, dynamic=dynamic)
    if target.name == "triton":
        assert sorted(run.tile_kernels) == [
            "adaptive_avg_pool",
            "adaptive_avg_pool and adaptive_max_pool",
            "adaptive_max_pool",
        ]


@pytest.mark.parametrize(
    "fn", [lambda x: x - x.mean((2, 3), keepdim=True), lambda x: (x * x).mean((2, 3)) - x.mean((2, 3)) ** 2]
)
def test_a_mean_that_stock_fuses_with_a_neighbour_stays_stocks(triton, fn):
    x = torch.randn(2, 8, 9, 11)
    assert triton.check(fn, x).kernels == [1]
    report = inductor_ext.explain(fn, *triton.place(x), options=triton.options)
    assert {(op.choice, op.reason[:20]) for op in report.ops} == {("stock", "as a plain reduction")}


def test_other_means_are_not_pools(triton):
    def fn(x, tokens):
        return x.mean((0, 2, 3)), x.mean(1), x.mean(-1), tokens.mean(-1), x.mean((2, 3), dtype=torch.float64)

    assert not triton.run(fn, torch.randn(2, 8, 9, 11), torch.randn(2, 30, 40)).tile_kernels


def test_the_gradient_over_more_elements_than_float16_can_count(any_target):
    def fn(x):
        return F.adaptive_avg_pool2d(x, 1) * 1024  # As a loss scale does, this keeps the gradient far from zero.

    any_target.check(fn, torch.randn(1, 3, 250, 270).half(), grad=True, dynamic=True)
