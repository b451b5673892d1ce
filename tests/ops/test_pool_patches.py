"""The adaptive pools and gradients that the window kernel computes."""

import pytest
import torch

from inductor_ext._core.decisions import collecting_decisions
from tests.support.harness import NAN, avg_pool, channels_last, evaluate, max_pool, with_specials

SMALL_WINDOWS = {
    "repeating": ((2, 3, 20, 10), (14, 7)),
    "enlarging": ((2, 9, 7, 5), (24, 6)),
    "one axis kept": ((3, 5, 41), (5, 37)),
    "one more element than a multiple": ((2, 3, 13, 10), (6, 7)),
    "3d": ((1, 2, 4, 7, 5), (6, 3, 2)),
}
NEIGHBOURS = {
    "alone": (torch.Tensor.detach, torch.flatten, True),
    "after a producer": (torch.relu, torch.flatten, False),
    "before a reduction": (torch.Tensor.detach, lambda x: x.amin(1), False),
}
GRADIENTS = {
    "channels last": (channels_last, (2, 8, 27, 13), (12, 6)),
    "channels last, enlarging": (channels_last, (2, 4, 5, 7), (14, 3)),
    "equal rows": (torch.clone, (2, 3, 8, 6, 12), (2, 4, 5)),
}


def checked(triton, fn, x, **kwargs):
    """Returns, for the forward and for any gradient, whether it got the window kernel."""
    # On a GPU, a lazy backward would be compiled on another thread, whose decisions are not collected.
    with collecting_decisions() as decisions, torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        triton.check(fn, x, **kwargs)
    return ["WindowPlan" in each.reason for each in decisions]


@pytest.mark.parametrize("name", SMALL_WINDOWS)
@pytest.mark.parametrize("pool", [avg_pool, max_pool])
def test_small_windows_in_half_precision(triton, pool, name):
    shape, size = SMALL_WINDOWS[name]
    x = with_specials(torch.randn(shape, dtype=torch.float16) * 4, 0.01)
    assert checked(triton, lambda x: pool(x * 2, size).neg(), x) == [True]


@pytest.mark.parametrize(("channels", "gets_patches"), [(3, True), (4, False), (9, False)])
def test_a_few_odd_channels_that_are_last(triton, channels, gets_patches):
    x = channels_last(with_specials(torch.randn(2, channels, 13, 10, dtype=torch.float16), 0.01))
    assert checked(triton, lambda x: avg_pool(x, (8, 7)), x) == [gets_patches]


@pytest.mark.parametrize("pool", [avg_pool, max_pool])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_even_windows_get_patches_only_if_nothing_would_fuse(triton, pool, name):
    before, after, gets_patches = NEIGHBOURS[name]
    x = with_specials(torch.randn(2, 3, 6, 16), 0.01)
    assert checked(triton, lambda x: after(pool(before(x), (3, 4))), x) == [gets_patches]


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_of_averages(triton, name):
    layout, shape, size = GRADIENTS[name]
    assert checked(triton, lambda x: avg_pool(x, size), layout(torch.randn(shape)), grad=True) == [False, True]


def test_a_nan_in_the_gradient_reaches_only_its_own_window(triton):
    x, grad = channels_last(torch.randn(1, 4, 11, 9)), channels_last(torch.randn(1, 4, 4, 7))
    grad[0, 1, 2, 3] = NAN
    run = triton.check(torch.ops.aten._adaptive_avg_pool2d_backward, grad, x)
    assert run.outputs[0].isnan().sum() == 4 * 3


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_kernel_for_small_symbolic_windows_serves_any_size(triton, layout):
    def fn(x):
        return avg_pool(x, (7, 4))

    first, *others = (layout(torch.randn(2, 3, *plane).round().half()) for plane in [(14, 8), (7, 5), (50, 23), (3, 2)])
    assert checked(triton, fn, first, grad=True, dynamic=True) == [layout is torch.clone, True]
    compiled = triton.compile(fn, dynamic=True)
    for x in others:
        triton.compare(evaluate(compiled, triton.place(x), grad=True), fn, (x,), grad=True)
