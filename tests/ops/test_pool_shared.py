"""Pools of one input read it once."""

import pytest
import torch

from inductor_ext.lowerings.pool import shared as pool_shared
from inductor_ext.lowerings.pool import triton as pool_launch
from tests.codegen.test_launch_plans import POOL_PLANS, build_for_sm90
from tests.support.harness import INF, avg_pool, channels_last, indexed_max_pool, max_pool, with_specials


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(pool_shared, "_LARGE", 0)
    monkeypatch.setattr(pool_shared, "_INPUT_BYTES_PER_TABLE_BYTE", 0)


def pyramid(x):
    return [avg_pool(x, (bins, bins)) for bins in (1, 2, 3, 6)]


def mixed(x):
    return avg_pool(x, (1, 2)), indexed_max_pool(x, (2, 1)), max_pool(x, (4, 6)), avg_pool(x, (2, 3))


@pytest.mark.parametrize("size", [(1, 1), (3, 4)])
@pytest.mark.parametrize("pool", [max_pool, indexed_max_pool])
def test_an_average_and_a_maximum_are_one_kernel(triton, pool, size):
    run = triton.check(
        lambda x: (avg_pool(x, size).tanh(), pool(x, size)), with_specials(torch.randn(2, 3, 20, 27), 1e-3)
    )
    assert run.kernels == [1]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_pyramid_is_one_pass(triton, at_any_size, tmp_path, layout):
    x = torch.randn(2, 8, 33, 29, dtype=torch.float16)
    x[0, 0, 16, 14] = INF  # This element lies in four bins of each level but the first.
    run = triton.check(pyramid, layout(x))
    assert run.passes_over_first_input == 1
    build_for_sm90(run, tmp_path)


def test_the_finest_level_needs_no_copy_if_a_global_pool_comes_first(triton, at_any_size):
    run = triton.check(lambda x: (avg_pool(x, (1, 1)), avg_pool(x, (3, 3))), torch.randn(2, 4, 20, 17))
    assert (run.passes_over_first_input, run.kernels) == (1, [2])


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["lanes span the row", "loops on both axes", "parts"])
def test_averages_and_maxima_with_ties_under_each_plan(triton, at_any_size, monkeypatch, plan):
    monkeypatch.setattr(pool_launch, "plan_pool", lambda shape: POOL_PLANS[plan])
    x = torch.randn(4, 21, 27).round()
    with_specials(x[0], 0.01)
    x[1] = -INF
    assert triton.check(mixed, x).passes_over_first_input == 1


def test_sizes_may_change_and_fall_below_the_bins(triton, at_any_size):
    compiled = triton.compile(mixed, dynamic=True)
    for plane in [(21, 27), (24, 12), (3, 5)]:
        x = torch.randn(2, *plane)
        triton.compare(torch.utils._pytree.tree_leaves(compiled(*triton.place(x))), mixed, (x,))


def test_only_bins_that_divide_share_a_pass(triton, at_any_size):
    def fn(x):
        return [avg_pool(x, size) for size in [(1, 2, 2), (2, 4, 6), (2, 4, 5)]]

    assert triton.check(fn, torch.randn(2, 7, 18, 23)).passes_over_first_input == 2


def test_a_result_that_is_changed_in_place_changes_no_other(triton, at_any_size):
    def fn(x, rows):
        changed = max_pool(x, (4, 6)).index_put_((rows,), x.new_full((), 9))
        return changed, max_pool(x, (4, 6)), max_pool(x, (2, 3))

    triton.check(fn, torch.randn(2, 21, 27), torch.tensor([1]))


def test_small_inputs_are_spared_the_extra_kernels(triton):
    assert triton.check(pyramid, torch.randn(1, 2, 33, 29)).tile_kernels == ["adaptive_avg_pool"] * 4


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", [(8, 256, 65, 65), (2, 3, 1081, 1921), (16, 96, 60, 91)], ids=str)
@pytest.mark.parametrize("fn", [pyramid, mixed])
def test_at_realistic_sizes(gpu, fn, shape, layout, dynamic):
    run = gpu.check(fn, layout(torch.randn(shape, dtype=torch.bfloat16)), dynamic=dynamic)
    assert len(run.tile_kernels) == 1
