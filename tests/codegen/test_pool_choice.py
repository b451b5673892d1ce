"""How pools are written in C++."""

import re

import pytest
import torch

from inductor_ext._core.decisions import collecting_decisions
from tests.support.harness import avg_pool, channels_last, indexed_max_pool, max_pool, safe_softmax, with_specials


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: max_pool(x, (2, 2)), channels_last(torch.randn(200, 3, 13, 13))),
        (lambda x: avg_pool(x, (2, 2)), torch.randn(100, 3, 44, 6)),
        (lambda x: safe_softmax(x, 1), torch.randn(300, 100, 3)),
    ],
    ids=["few channels", "narrow rows", "softmax"],
)
def test_a_short_dimension_starts_no_threads_for_each_result(cpp, fn, x):
    run = cpp.check(fn, x, options={"cpp.threads": 2})
    assert run.fallbacks == []
    assert re.findall(r"^( +)#pragma omp parallel", run.code, re.MULTILINE) == [" " * 4]


def test_a_window_that_makes_no_loop_stays_vectorised(cpp):
    run = cpp.check(lambda x: max_pool(x * 2, (7, 7)), torch.randn(4, 64, 7, 7))
    assert "at::vec::Vectorized" in run.code


def test_a_loop_of_ours_gets_the_large_pools_that_lose_no_fusion(cpp):
    def fn(small, large, last):
        uneven, even = (3, 4), (4, 9)
        looped = avg_pool(large, uneven), indexed_max_pool(large, even)
        looped += (max_pool(large.view(40, 8, 180, 3), (4, 2)), avg_pool(last, (2, 3)))
        return looped, avg_pool(small, uneven), avg_pool(large, even), avg_pool(large.relu(), uneven)

    with collecting_decisions() as decisions:
        cpp.check(fn, torch.randn(2, 8, 20, 27), torch.randn(40, 8, 20, 27), channels_last(torch.randn(40, 8, 20, 27)))
    assert [each.choice for each in decisions] == ["C++ loop"] * 4 + ["Inductor IR"] * 3


def test_a_global_pool_that_suits_no_loop_is_folded_by_rows(cpp):
    def fn(one, two):
        return avg_pool(one, (1, 1)), max_pool(two.relu(), (1, 1)), avg_pool(two[:, 4:], (1, 1))

    one, two = (channels_last(torch.randn(batch, 90, 41, 37)) for batch in (1, 2))
    with collecting_decisions() as decisions:
        run = cpp.check(fn, one, with_specials(two, 0.0005), options={"cpp.threads": 2})
    assert [each.choice for each in decisions] == ["Inductor IR"] * 3
    assert f"<static_cast<int64_t>({41 * 37}L)" not in run.code
