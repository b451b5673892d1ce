"""Every form that a plan can give a kernel, on inputs small enough for the interpreter, and built for an H100."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.codegen.triton.pool.plan import PoolPlan
from inductor_ext.codegen.triton.rows.shape import RowPlan
from inductor_ext.codegen.triton.tile.kernel import TileKernel
from inductor_ext.lowerings.common import rows as row_launch
from inductor_ext.lowerings.pool import triton as pool_launch
from tests.ops.test_softmax import special_rows
from tests.support import sm90
from tests.support.harness import (
    FLOATS,
    POOLS,
    avg_pool,
    channels_last,
    conv_operands,
    indexed_max_pool,
    max_pool,
    safe_softmax,
    sm90_builds,
    with_specials,
)

POOL_PLANS = {
    "one thread per window": PoolPlan(block=32, lanes=1, warps=1),
    "lanes span the row": PoolPlan(block=8, lanes=16, warps=4),
    "loops on both axes": PoolPlan(block=16, lanes=2, warps=1, unroll=3),
    "parts": PoolPlan(block=64, lanes=4, warps=2, parts=4),
    "more parts than rows": PoolPlan(block=128, lanes=4, warps=2, unroll=2, parts=16),
}
ROW_PLANS = {
    "several chunks held": RowPlan(block=4, lanes=32, held=7, warps=4),
    "partly held": RowPlan(block=2, lanes=32, held=2, warps=1, unroll=2),
    "nothing held": RowPlan(block=16, lanes=16, held=0, warps=1, unroll=4),
    "parts": RowPlan(block=4, lanes=16, held=0, warps=1, unroll=2, parts=8),
    "all held, with a rim": RowPlan(block=4, lanes=32, held=7, warps=4, aligned_to=4),
    "partly held, with a rim": RowPlan(block=2, lanes=32, held=3, warps=1, unroll=2, aligned_to=8),
    "overlapping": RowPlan(block=8, lanes=32, held=3, warps=1, unroll=2, overlap=3),
    "overlapping parts": RowPlan(block=16, lanes=16, held=0, warps=1, unroll=2, parts=4, overlap=6),
    "parts, with a rim": RowPlan(block=1, lanes=16, held=0, warps=1, unroll=2, parts=4, aligned_to=8),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("plan", POOL_PLANS)
def test_pool_plans(triton, monkeypatch, plan, dynamic):
    monkeypatch.setattr(pool_launch, "plan_pool", lambda shape: POOL_PLANS[plan])
    xs = [with_specials(torch.randn(2, 20, 27), share=0.02) for _ in POOLS]
    run = triton.check(lambda *xs: [pool(x, (3, 2)) for pool, x in zip(POOLS, xs)], *xs, dynamic=dynamic)
    assert len(run.tile_kernels) == 3


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("plan", ROW_PLANS)
def test_softmax_plans(triton, monkeypatch, plan, dynamic):
    monkeypatch.setattr(row_launch, "plan_rows", lambda shape: ROW_PLANS[plan])

    def fn(x, y, bias):
        return safe_softmax(x, 1) + bias, safe_softmax(y, 0)

    run = triton.check(fn, special_rows(197), special_rows(197).T.contiguous(), torch.randn(197), dynamic=dynamic)
    assert run.kernels == [4 if "parts" in plan else 2]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("plan", ROW_PLANS)
def test_every_arithmetic_under_every_row_plan(triton, monkeypatch, assert_builds, plan, dynamic):
    monkeypatch.setattr(row_launch, "plan_rows", lambda shape: ROW_PLANS[plan])

    def fn(a, b, c, d, e, labels, weights):
        smoothed = F.cross_entropy(d, labels, weights.detach(), label_smoothing=0.2, reduction="none")
        return (
            a.softmax(1),
            b.log_softmax(1),
            F.cross_entropy(c, labels, reduction="none"),
            smoothed,
            e.softmax(1) * weights,
        )

    rows = [
        special_rows(197),
        special_rows(197),
        special_rows(197),
        torch.randn(8, 197) - 50,
        torch.randn(8, 199)[:, 2:],
    ]
    labels = torch.tensor([0, 196, 5, 195, 3, 7, 1, -100])
    run = triton.check(fn, *rows, labels, torch.rand(197), grad=True, dynamic=dynamic)
    assert {"softmax gradient", "log_softmax gradient", "cross entropy", "cross entropy gradient"} < {*run.tile_kernels}
    if not dynamic:
        assert_builds(run.code)


@pytest.mark.parametrize("length", [3, 8, 9])
def test_a_rim_may_hold_the_whole_row(triton, monkeypatch, length):
    monkeypatch.setattr(row_launch, "plan_rows", lambda shape: ROW_PLANS["partly held, with a rim"])
    triton.check(lambda x: x.softmax(1), torch.randn(11, length), dynamic=True)


def every_kernel(x, y, z, rows, long_rows):
    pools = (
        avg_pool(x, (6, 6)),
        max_pool(y.detach(), (1, 1)),
        indexed_max_pool(y, (6, 7)),
        avg_pool(channels_last(z), (70, 3)),
    )
    return pools, safe_softmax(rows, 1), safe_softmax(long_rows, 1)


def inputs(dtype):
    shapes = [(2, 4, 65, 65), (1, 2, 40, 40), (1, 8, 9, 30), (4, 197), (2, 9000)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def test_64_bit_indices(triton, monkeypatch):
    monkeypatch.setattr(TileKernel, "_fits_int32", lambda self: False)
    assert "tl.program_id(0).to(tl.int64)" in triton.check(every_kernel, *inputs(torch.float32), grad=True).code


@pytest.mark.slow
def test_convolutions_build_for_sm90(triton, tmp_path):
    def fn(sliding, last, dense):
        return F.conv1d(*sliding, padding=5, groups=8), F.conv1d(*last, groups=8).sum(), F.conv1d(*dense)

    x, *rest = conv_operands((2, 8, 64), (8, 1, 11), torch.bfloat16)
    dense = conv_operands((1, 16, 40), (16, 16, 3), torch.float16)
    run = triton.run(fn, [x, *rest], [channels_last(x), *rest], dense, grad=True)
    assert set(run.tile_kernels) == {"conv1d", "conv1d as a matrix product", "conv1d weight gradient", "depthwise"}
    build_for_sm90(run, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype != torch.float16], ids=str)
def test_kernels_build_for_sm90_without_what_ptxas_miscompiles(triton, tmp_path, dtype):
    run = triton.run(every_kernel, *inputs(dtype), grad=True, dynamic=dtype == torch.float32)
    assert len(set(run.tile_kernels)) == 9
    build_for_sm90(run, tmp_path)


@pytest.mark.slow
def test_gradients_inlined_in_stocks_kernels_build_without_it_too(triton, tmp_path):
    def fn(x, y):
        return avg_pool(x.sin(), (3, 4)), safe_softmax(x, -1), max_pool(y.sin(), (19, 23))

    build_for_sm90(triton.check(fn, torch.randn(2, 3, 20, 30), torch.randn(8, 3, 21, 29), grad=True), tmp_path)


def test_producers_that_divide_a_small_index_build_without_packed_adds(triton, tmp_path):
    def fn(x):
        repeated = F.pad(x.repeat_interleave(3, -1), (2, 3)).roll(7, -1)
        return safe_softmax(repeated, -1), safe_softmax(F.pad(x[:, :50], (2, 3)).repeat(1, 3), -1)

    build_for_sm90(triton.check(fn, torch.randn(4, 61)), tmp_path)


def test_the_gradient_of_a_strided_filter_builds_without_packed_adds(triton, tmp_path):
    def fn(x, weight):
        y = F.conv1d(x[0, 0, 0].expand_as(x), weight, stride=5, padding=2, groups=16)
        return y, y.mean(-1)

    build_for_sm90(triton.run(fn, torch.randn(2, 16, 606), torch.randn(16, 1, 5), grad=True), tmp_path)


def build_for_sm90(run, tmp_path):
    sources = [each for each in sm90.kernels(run.code) if "# inductor_ext" in each or "adaptive" in each]
    assert sources
    for build in sm90_builds(sources, tmp_path):
        assert build.cubin
        assert not re.search(r"\.[su]16x2", build.ptx)
