"""On a CPU, some classes of large pools are ATen's."""

import re

import pytest
import torch

from inductor_ext.lowerings import pool_choice
from tests.harness import avg_pool, channels_last, indexed_max_pool, max_pool, safe_softmax, with_specials
from tests.test_dynamic import graphs_for

AVG, MAX = "inductor_ext.adaptive_avg_pool", "inductor_ext.adaptive_max_pool"


def transposed(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize(
    ("pool", "size", "layout", "dtype", "by_aten"),
    [
        (indexed_max_pool, (3, 4), channels_last, torch.float32, [MAX, f"{MAX}_backward"]),
        (indexed_max_pool, (2, 3, 4), channels_last, torch.float32, [f"{MAX}_backward"]),
        (indexed_max_pool, (3, 4), transposed, torch.float32, [f"{MAX}_backward"]),
        (indexed_max_pool, (5, 4), channels_last, torch.bfloat16, [MAX, f"{MAX}_backward"]),
        (indexed_max_pool, (3, 4), channels_last, torch.bfloat16, [MAX]),
        (avg_pool, (3, 4), channels_last, torch.float32, [AVG, f"{AVG}_backward"]),
        (avg_pool, (3, 4), channels_last, torch.bfloat16, [AVG]),
    ],
)
def test_they_keep_eagers_values_and_layouts(cpp, monkeypatch, pool, size, layout, dtype, by_aten):
    monkeypatch.setattr(pool_choice, "_LARGE", 0)
    x = torch.randn(2, 8, *[5] * (len(size) - 2), 20, 27, dtype=dtype)
    run = cpp.check(lambda x: pool(x * 2, size), layout(with_specials(x, 0.001)), grad=True)
    assert run.fallbacks == by_aten


def test_symbolic_sizes_stay_symbolic(cpp, monkeypatch):
    monkeypatch.setattr(pool_choice, "_LARGE", 0)
    inputs = [torch.randn(2, 3, *plane) for plane in [(20, 27), (9, 14), (12, 8)]]
    assert graphs_for(cpp, lambda x: (avg_pool(x, (3, 4)), indexed_max_pool(x, (3, 4))), inputs, dynamic=True) == 1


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


def test_the_size_decides(cpp):
    def fn(small, large):
        return avg_pool(small, (3, 4)), avg_pool(large, (3, 4))

    assert cpp.check(fn, *(channels_last(torch.randn(batch, 8, 20, 27)) for batch in (2, 40))).fallbacks == [AVG]
