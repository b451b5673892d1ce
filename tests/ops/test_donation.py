"""The backward pass may overwrite a saved tensor only if nothing else can read it."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from tests.support.harness import safe_softmax

COPIES = {
    "transposed": lambda y: y.clone().mT,
    "sliced": lambda y: y.to(y.dtype, copy=True)[:, :1].expand_as(y),
    "split": lambda y: y.clone().split(2, 1)[1],
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_view_of_a_copy_of_a_saved_tensor_outlives_the_backward(target, copy, dynamic):
    def fn(x):
        y = x @ x
        return y.sin(), copy(y).detach()

    target.check(fn, torch.randn(4, 6, 6) / 2, grad=True, dynamic=dynamic)


def test_a_copy_of_a_softmax_outlives_the_backward(triton):
    def fn(x, weight):
        return COPIES["sliced"](safe_softmax(x @ weight, -1))

    triton.check(fn, torch.randn(5, 24, 3), torch.randn(3, 5), grad=True)


def only_saves(x):
    return (x @ x).sin()


def saves_and_returns(x):
    y = x @ x
    return y.sin(), y.detach()


def test_a_saved_tensor_that_nothing_else_reads_is_still_overwritten(target):
    _, backward = target.check(only_saves, torch.randn(4, 6, 6) / 2, grad=True).graphs
    assert "in_out_ptr0" in backward
    assert "del bmm  # reuse" in backward


def test_a_cached_backward_serves_only_the_same_donations(cpp):
    hits = []
    with fresh_cache(), torch._inductor.config.patch(fx_graph_cache=True):
        for fn in (only_saves, saves_and_returns, only_saves):
            counters.clear()
            cpp.check(fn, torch.randn(4, 6, 6) / 2, grad=True)
            hits.append(counters["inductor"]["fxgraph_cache_hit"])
    assert hits == [0, 0, 2]
