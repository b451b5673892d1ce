"""The harness reads generated code with patterns. These tests show that each pattern sees what it claims to see."""

import pytest
import torch

from tests.support.harness import avg_pool, max_pool


@pytest.mark.slow
def test_the_count_of_kernels_rises_with_fusion_off(any_target):
    def fn(x):
        y = x.sin()
        return y, y.cos()

    x = torch.randn(5, 40)
    assert any_target.check(fn, x).kernels == [1]
    assert any_target.check(fn, x, options={"max_fusion_size": 1}).kernels == [2]


def test_loop_nests_are_counted_inside_and_outside_parallel_regions(cpp):
    def fn(large, small):
        return large.sum(1), small.sin(), large.sum()

    run = cpp.run(fn, torch.randn(300, 1001), torch.randn(37), options={"cpp.threads": 2})
    assert "#pragma omp for" in run.code
    assert (run.code.count("cpp_pybinding("), run.kernels, run.passes_over_first_input) == (1, [3], 2)


def test_a_loop_of_our_own_is_one_kernel(cpp):
    run = cpp.run(lambda x: max_pool(x, (3, 4)), torch.randn(2, 8, 100, 103))
    assert ("using namespace inductor_ext" in run.code, run.kernels) == (True, [1])


def test_fallbacks_of_each_spelling_are_found(cpp):
    def fn(x, mask, values):
        scattered = x.sin().index_put_((mask,), values)
        return x.sort()[0], x.cos().bernoulli_(0.5), scattered, avg_pool(x, (0, 1))

    run = cpp.run(fn, torch.randn(2, 1, 3, 4), torch.tensor([True, False]), torch.randn(1, 1, 3, 4))
    assert sorted(run.fallbacks) == [
        "aten.bernoulli_",
        "aten.index_put_",
        "aten.sort",
        "inductor_ext.adaptive_avg_pool",
    ]
