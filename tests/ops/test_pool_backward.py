"""The gradients of pools, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from inductor_ext.codegen.triton.pool import gradient_kernels
from tests.support.harness import (
    FLOATS,
    avg_pool,
    channels_last,
    deterministic_mode,
    evaluate,
    max_pool,
    safe_softmax,
    with_specials,
)

SHAPES = {
    "1d": ((2, 3, 101), (4,)),
    "2d": ((9, 4, 23, 25), (3, 4)),
    "even": ((2, 3, 12, 16), (3, 2)),
    "one axis even": ((3, 24, 25), (3, 2)),
    "small windows": ((2, 3, 7, 9), (5, 6)),
    "larger output": ((1, 2, 3, 5), (7, 6)),
    "much larger output": ((1, 2, 2, 30), (41, 4)),
    "global": ((2, 3, 5, 7), (1, 1)),
    "3d": ((2, 2, 9, 14, 17), (2, 3, 2)),
}


def both_pools(size):
    return lambda x, y: (avg_pool(x, size), max_pool(y, size))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled(cpp="2d|small|-larger")
def test_gradients_are_gathers(target, name):
    shape, size = SHAPES[name]
    run = target.check(both_pools(size), torch.randn(shape), with_specials(torch.randn(shape), 0.01), grad=True)
    assert run.fallbacks == []
    assert "atomic_add(" not in run.code


@pytest.mark.slow
@pytest.mark.parametrize("layout", [channels_last, lambda x: x.mT.contiguous().mT], ids=["channels last", "transposed"])
@pytest.mark.parametrize(("shape", "size"), [((2, 4, 14, 19), (2, 3)), ((2, 3, 6, 4, 8), (3, 2, 2))], ids=["2d", "3d"])
@pytest.mark.sampled(cpp="2d-channels|3d-transposed")
def test_layouts(target, layout, shape, size):
    target.check(both_pools(size), layout(torch.randn(shape)), layout(torch.randn(shape)), grad=True)


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "dynamic"), [(3, False), (136, False), (160, False), (24, True)])
def test_max_gradient_with_channels_last_over_several_spans(triton, channels, dynamic):
    x = channels_last(torch.randn(2, channels, 11 + 60 // channels * 2, 13))
    run = triton.check(lambda x: max_pool(x, (3, 2)), x, grad=True, dynamic=dynamic)
    assert "adaptive max pool gradient" in run.tile_kernels


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sampled(cpp="bfloat16")
def test_dtypes(target, dtype):
    x = torch.randn(8, 4, 19, 21, dtype=dtype)
    target.check(both_pools((2, 4)), x, x.clone(), grad=True)


def test_an_infinite_gradient_stays_in_its_bin(target):
    grad, x = torch.ones(1, 2, 3, 3), torch.randn(1, 2, 20, 22)
    grad[0, 0, 1, 1] = float("inf")
    indices = F.adaptive_max_pool2d(x, 3, return_indices=True)[1]

    def fn(grad, x, indices):
        aten = torch.ops.aten
        return aten._adaptive_avg_pool2d_backward(grad, x), aten.adaptive_max_pool2d_backward(grad, x, indices)

    target.check(fn, grad, x, indices)


def test_the_gradients_of_a_pyramid_and_its_activation_are_written_once(triton):
    def fn(x):
        x = x.relu()
        return avg_pool(x, (2, 2)), avg_pool(x, (3, 3)), max_pool(x, (5, 5))

    backward = triton.check(fn, torch.randn(2, 3, 23, 25), grad=True).graphs[1]
    assert backward.count("((2, 3, 23, 25)", backward.index("def call"), backward.index("return (")) == 1


def test_training_does_not_keep_the_input_of_a_pool(target):
    (x,) = target.place(torch.randn(2, 3, 23, 25))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        target.compile(lambda x: avg_pool(x, (3, 3)) + max_pool(x, (3, 3)))(x.requires_grad_())
    assert saved == [2 * 3 * 3 * 3]


def test_deterministic_mode_allows_it_and_repeats_bit_for_bit(target):
    x = torch.randn(2, 3, 14, 17)
    compiled = target.compile(both_pools((5, 6)))
    with deterministic_mode():
        first, second = (evaluate(compiled, target.place(x, x), grad=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    target.compare(first, both_pools((5, 6)), (x, x), grad=True)


def test_empty_batch(target):
    target.check(both_pools((3, 3)), torch.randn(0, 2, 5, 7), torch.randn(0, 2, 5, 7), grad=True)


@pytest.mark.parametrize("pool", [avg_pool, max_pool])
def test_an_empty_output_fails_only_when_its_backward_runs(target, pool):
    x = target.place(torch.randn(2, 3, 5))[0].requires_grad_()
    output = target.compile(lambda x: pool(x, (0,)))(x)
    assert output.shape == (2, 3, 0)
    with pytest.raises(RuntimeError, match="Expected grad_output to have non-zero size"):
        output.sum().backward()


@pytest.mark.slow
def test_activation_checkpointing_recomputes_our_ops(target):
    def block(x):
        return safe_softmax(avg_pool(x.sin(), (3, 4)) * max_pool(x, (3, 4)), -1)

    run = target.check(lambda x: checkpoint(block, x, use_reentrant=False).cos(), torch.randn(2, 3, 20, 30), grad=True)
    assert run.tile_kernels.count("adaptive_avg_pool") == (2 if target.name == "triton" else 0)
    assert run.fallbacks == []


def test_autocast(target):
    def fn(x, weight):
        with torch.autocast(target.device, torch.bfloat16):
            hidden = x @ weight
            # On CUDA, eager's own backward fails for a bfloat16 safe softmax under autocast.
            return avg_pool(hidden, (3, 4)), max_pool(hidden, (3, 4)), safe_softmax(hidden.float(), -1)

    args = torch.randn(2, 3, 20, 8), torch.randn(8, 30) / 8
    for got, want in zip(
        target.run(fn, *args, grad=True).outputs, evaluate(fn, target.place(*args), True), strict=True
    ):
        assert got.dtype == want.dtype
        # Eager rounds to bfloat16 after each step, so the two agree to about one bfloat16 step overall.
        assert (got - want).float().norm() <= 2**-7 * want.float().norm()


@pytest.mark.parametrize(
    ("shape", "size", "consumer"),
    [((1, 2, 70_000), (6,), torch.clone), ((1, 1, 3, 330, 330), (2, 330, 330), torch.sin)],
    ids=["a long axis", "a long stride, inlined"],
)
def test_the_bins_of_a_large_input_do_not_overflow_an_index(triton, shape, size, consumer):
    triton.check(lambda x: avg_pool(consumer(x), size), torch.randn(shape), grad=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("pool", [avg_pool, max_pool])
def test_small_planes_share_a_program_and_its_last_run_may_be_short(triton, monkeypatch, pool, dynamic):
    monkeypatch.setattr(gradient_kernels, "_FEWEST_RUNS", 1)
    size = (3, 3) if pool is avg_pool else (6, 16)
    run = triton.check(lambda x: pool(x, size), torch.randn(29, 3, 7, 20), grad=True, dynamic=dynamic)
    assert "plane = first_plane + position //" in run.code
