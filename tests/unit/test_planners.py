"""The launch planners, called directly. Each test shows one rule, and the last ones check plans of random shapes."""

import math
import random
from dataclasses import replace

import pytest
import sympy

from inductor_ext.codegen.common.target import WARP
from inductor_ext.codegen.common.windows import Axis, Filter
from inductor_ext.codegen.triton.conv.plan import ConvShape, plan_conv, plan_gemm, plan_weight_gradient
from inductor_ext.codegen.triton.pool import plan as pool_planner
from inductor_ext.codegen.triton.pool.plan import PoolShape, plan_pool
from inductor_ext.codegen.triton.rows.plan import plan_rows
from inductor_ext.codegen.triton.rows.shape import RowShape

MULTIPROCESSORS = 132


@pytest.fixture(autouse=True)
def hints_with_no_graph(monkeypatch):
    monkeypatch.setattr(pool_planner, "hint", lambda size: int(sympy.sympify(size).subs(SIDE, 65)))


SIDE = sympy.Symbol("side", integer=True, positive=True)


def softmax(rows, length, run=1, aligned=16, itemsize=2, is_static=True, **work):
    return plan_rows(RowShape(rows, length, is_static, run, aligned, itemsize, MULTIPROCESSORS, **work))


def pool(planes, side, bins, channels=1, aligned=1, itemsize=2, with_indices=False):
    axes = [Axis(sympy.sympify(side), sympy.Integer(bins))] * 2
    outputs, results = planes * channels * bins**2, 1 + with_indices
    return plan_pool(PoolShape(axes, 1, outputs, channels, aligned, itemsize, with_indices, results, MULTIPROCESSORS))


def conv_shape(
    taps, length=2048, stride=1, dilation=1, inputs=1, outputs=1, last=(False, False), aligned=16, can_shift=False
):
    conv = Filter(taps, stride, taps // 2, dilation, inputs, outputs)
    return ConvShape(conv, 8, 512, length, *last, aligned, aligned, can_shift, 2, MULTIPROCESSORS)


@pytest.mark.parametrize("length", [1, 49, 197, 1500, 16384, 26624])
def test_a_softmax_row_that_fits_is_read_once(length):
    plan = softmax(4096, length)
    assert plan.parts == 1
    assert (plan.held - 1) * plan.lanes < length <= plan.held * plan.lanes


def test_a_softmax_row_that_does_not_fit_is_read_twice():
    plan = softmax(4096, 131072)
    assert (plan.parts, plan.block) == (1, 1)
    assert plan.held * plan.lanes <= 26624


def test_softmax_rows_are_split_only_if_they_leave_the_gpu_idle():
    assert [softmax(rows, 131072).parts > 1 for rows in (1, 98, 99)] == [True, True, False]
    assert softmax(1, 8192).parts == 1


def test_a_program_takes_more_short_softmax_rows_when_there_are_plenty():
    assert softmax(10**7, 20).block > softmax(1000, 20).block


def test_strided_softmax_rows_are_loaded_side_by_side():
    assert softmax(131072, 150, run=16384).block >= 2 * WARP
    assert softmax(131072, 4000, run=16384).block * 2 == 128


def test_programs_overlap_only_where_they_would_share_sectors():
    assert [softmax(10**5, 300, run, math.gcd(run, 16), 4).overlap for run in (729, 300, 736)] == [7, 4, 0]


def test_only_long_rows_that_are_not_aligned_get_a_rim():
    assert [softmax(4096, length, aligned=1).aligned_to for length in (197, 577, 50257)] == [1, 8, 8]
    assert softmax(4096, 50304).aligned_to == 1


@pytest.mark.parametrize("seed", range(3))
def test_every_row_plan_is_one_that_triton_can_launch(seed):
    draw = random.Random(seed)
    kinds = [{"operands": 2}, {"has_results": False}, {"has_results": False, "operands": 2}, {"reduces": False}]
    for _ in range(2000):
        rows, length, run = (round(math.exp(draw.uniform(0, math.log(most)))) for most in (10**7, 10**6, 999))
        run, is_static = draw.choice([1, run]), draw.random() < 0.7
        layout = run, math.gcd(length if run == 1 else run, 16 if is_static else 1), draw.choice([2, 4, 8]), is_static
        work = draw.choice(kinds) | {"is_gathered": draw.random() < 0.2}
        plan = softmax(rows, length, *layout, **work)
        merged_parts = plan.parts if work.get("reduces", True) else 1
        assert all(each.bit_count() == 1 for each in (plan.warps, plan.block, plan.lanes, merged_parts)), plan
        assert 2 * plan.overlap <= plan.block, plan
        assert plan.warps <= 32 and min(plan.unroll, plan.parts) >= 1, plan
        assert plan.held + plan.unroll <= 24 and plan.block * plan.lanes <= 16 * WARP * plan.warps, plan


def test_a_few_large_windows_are_split_and_many_are_not():
    assert pool(6, 1080, 7).parts > 1
    assert pool(16384, 1080, 7).parts == pool(6, 20, 7).parts == 1


def test_threads_share_a_window_when_windows_are_few():
    assert pool(2, 65, 6).lanes > pool(16384, 65, 6).lanes


def test_with_channels_last_a_thread_takes_a_vector_of_channels():
    plan = pool(64, 27, 12, channels=1152, aligned=16)
    assert (plan.lanes, plan.block // (plan.warps * WARP)) == (1, 8)
    with_indices = pool(64, 27, 12, channels=1152, aligned=16, with_indices=True)
    assert with_indices.block == with_indices.warps * WARP


def test_symbolic_windows_are_unrolled_less():
    assert pool(16384, SIDE, 6).unroll < pool(16384, 65, 6).unroll


def test_a_short_filter_loads_vectors_only_from_aligned_rows():
    assert [plan_conv(conv_shape(4, aligned=aligned)).chunk for aligned in (16, 4, 1)] == [8, 4, 1]


def test_a_long_filter_gets_a_longer_run_and_a_large_dilation_a_shorter_one():
    assert plan_conv(conv_shape(31)).run > plan_conv(conv_shape(4)).run
    assert plan_conv(conv_shape(31, dilation=300)).run < plan_conv(conv_shape(31)).run


def test_rows_are_shifted_only_if_they_are_long_and_not_aligned():
    def is_shifted(taps=5, **changes):
        return plan_conv(conv_shape(taps, **{"aligned": 1, "can_shift": True, **changes})).is_shifted

    assert is_shifted() and is_shifted(31, stride=2)
    assert not any(
        [is_shifted(aligned=8), is_shifted(length=40), is_shifted(can_shift=False), is_shifted(31, dilation=9)]
    )


def test_outputs_of_one_group_share_a_tile():
    assert [plan_conv(conv_shape(10, outputs=outputs)).channels for outputs in (8, 512)] == [8, 16]


def test_a_weight_gradient_is_split_only_if_each_part_has_enough_steps():
    assert plan_weight_gradient(conv_shape(3, length=64)).parts == 1
    assert plan_weight_gradient(conv_shape(3, length=65536)).parts > 1


def test_a_matrix_product_takes_no_tile_that_is_too_small_or_too_large():
    small, large = (plan_gemm(conv_shape(3, length=size, inputs=size, outputs=size)) for size in (2, 4096))
    assert [(each.channels, each.positions, each.terms) for each in (small, large)] == [(16, 16, 16), (128, 64, 32)]


@pytest.mark.parametrize("seed", range(3))
def test_every_plan_is_one_that_triton_can_launch(seed):
    draw = random.Random(seed)

    def size(most):
        return round(math.exp(draw.uniform(0, math.log(most))))

    for _ in range(300):
        layout = {"aligned": draw.choice([1, 2, 4, 16]), "itemsize": draw.choice([2, 4, 8])}
        last = draw.choice([(False, False), (True, False), (True, True)])
        shape = conv_shape(size(64), size(10**5), size(5), size(20), outputs=size(20), last=last)
        shape = replace(shape, output_aligned=layout["aligned"])
        rows = softmax(size(10**6), size(10**6), draw.choice([1, size(999)]), **layout)
        windows = pool(size(10**4), size(2000), size(30), draw.choice([1, size(999)]), **layout)
        tiles = [(each.warps, each.block, each.lanes, each.parts) for each in (rows, windows)]
        tiles += [
            (c.warps, c.items, c.channels, c.chunk, c.run) for c in (plan_conv(shape), plan_weight_gradient(shape))
        ]
        for warps, *sides in tiles:
            assert warps <= 32
            assert all(each.bit_count() == 1 for each in (warps, *sides)), tiles
