"""``eager_kernels``. With no GPU, the same router is put in front of the CPU's kernels, and runs the interpreter."""

import collections
import logging

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from inductor_ext import eager_kernels
from inductor_ext._eager import routing
from inductor_ext._eager.calls import RESTATED
from tests.support.harness import (
    INF,
    avg_pool,
    channels_last,
    deterministic_mode,
    evaluate,
    indexed_max_pool,
    safe_softmax,
    with_specials,
)


@pytest.fixture
def router(triton, monkeypatch):
    fresh = routing.Router([triton.device.upper()], triton.options)
    monkeypatch.setattr(routing, "gpu_router", lambda: fresh)
    return fresh


@pytest.fixture
def launches(monkeypatch):
    counts, launch = collections.Counter(), routing._launch

    def counting(call, *args):
        counts[call.op.__name__.removesuffix(".default")] += 1
        return launch(call, *args)

    monkeypatch.setattr(routing, "_launch", counting)
    return counts


def check(target, fn, x, grad=False):
    with eager_kernels():
        outputs = evaluate(fn, target.place(x), grad)
    target.compare(outputs, fn, (x,), grad)


@pytest.mark.parametrize("pool", [avg_pool, indexed_max_pool])
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: torch.randn(3, 50), (7,)),
        (lambda: channels_last(with_specials(torch.randn(2, 8, 13, 17).half())), (3, 5)),
        (lambda: torch.randn(2, 3, 7, 9, 12)[..., 1::2], (2, 4, 8)),
    ],
    ids=["1-d", "channels last", "3-d strided"],
)
def test_pools_and_their_gradients(triton, router, launches, pool, make, size):
    check(triton, lambda x: pool(x, size), make(), grad=True)
    assert list(launches.values()) == [1, 1]


WINDOWS = {
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 4, 3, 1, ceil_mode=True), (2, 3, 20)),
    "avg_pool2d": (lambda x: F.avg_pool2d(channels_last(x), 3, 1, 1), (2, 4, 6, 7)),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False), (2, 5, 6, 7)),
    "max_pool3d": (lambda x: F.max_pool3d(channels_last(x), 3, 2, 1), (1, 2, 5, 6, 7)),
    "linear": (lambda x: F.interpolate(x, scale_factor=0.5, mode="linear"), (2, 3, 21)),
    "bilinear": (lambda x: F.interpolate(channels_last(x), (8, 16), mode="bilinear"), (2, 4, 6, 7)),
    "bicubic": (lambda x: F.interpolate(x, (9, 5), mode="bicubic", align_corners=True), (1, 2, 6, 7)),
    "trilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), (1, 2, 3, 4, 5)),
    "antialiased": (lambda x: F.interpolate(x, (4, 2), mode="bilinear", antialias=True), (1, 2, 10, 9)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_gradients_of_fixed_pools_and_resizes_are_ours_in_deterministic_mode(triton, router, launches, name):
    fn, size = WINDOWS[name]
    x = torch.randn(size)
    with deterministic_mode(), eager_kernels():
        outputs = evaluate(fn, triton.place(x), grad=True)
    triton.compare(outputs, fn, (x,), grad=True)
    assert list(launches.values()) == [1]


@pytest.mark.parametrize(("dim", "dtype"), [(-1, None), (1, torch.float64)])
def test_softmax_and_its_gradient(triton, router, launches, dim, dtype):
    """On CUDA, autograd's own formula rejects the gradient of a softmax that casts."""
    x = torch.randn(3, 37, 21)
    x[1] = -INF
    check(triton, lambda x: safe_softmax(x, dim, dtype), x, grad=dtype is None)
    assert launches == {"safe_softmax": 1}


def test_new_shapes_share_graphs_which_outlive_the_block(triton, router):
    for step in range(10):
        check(triton, lambda x: safe_softmax(x, -1), torch.randn(2 + step, *[2] * (step % 3), 40 + 13 * step))
        size = (2 + step % 3, 3)
        check(triton, lambda x, size=size: avg_pool(x, size), torch.randn(1 + step % 2, 2, 20 + step, 31 - step))
        torch.compiler.reset()
    assert router.graph_count() == 2


def test_a_result_is_an_ordinary_tensor(triton, router):
    (x,) = triton.place(torch.randn(2, 3, 40))
    with eager_kernels():
        with torch.inference_mode():
            assert safe_softmax(x, -1).is_inference()
        pooled = avg_pool(x.requires_grad_()[None], (2, 4))
        assert not pooled._is_view()
        pooled.mul_(2).sum().backward()
    assert x.grad.sum().item() == pytest.approx(2 * pooled.numel())


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: avg_pool(x.long(), (2, 2)), "not a floating-point type"),
        (lambda x: indexed_max_pool(x[None], (2, 2)), "a rank that eager rejects"),
        (
            lambda x: torch.ops.aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None),
            "does not fit the input",
        ),
        (lambda x: torch.ops.aten.upsample_bilinear2d_backward(x, [4, 4], x.shape, False), "does not fit the sizes"),
        (lambda x: safe_softmax(x, 4), "lacks that dimension"),
        (lambda x: torch.ops.aten._adaptive_avg_pool2d_backward(x.double(), x), "does not fit the input"),
    ],
)
def test_what_eager_rejects_gets_its_error(triton, router, caplog, fn, reason):
    (x,) = triton.place(torch.randn(2, 3, 5, 5))
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        fn(x)
    with caplog.at_level(logging.INFO, "inductor_ext"), eager_kernels(), pytest.raises(expected.type) as error:
        fn(x)
    assert str(error.value) == str(expected.value)
    assert reason in caplog.text


def test_aten_is_back_after_the_last_user_and_keeps_disabled_families(triton, router, launches, monkeypatch, capfd):
    def tables():
        return [torch._C._dispatch_dump(op.name()) for op in RESTATED]

    before, (x,) = tables(), triton.place(torch.randn(2, 3, 40))
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", "pool")
    whole_process = eager_kernels()
    with pytest.raises(ZeroDivisionError), eager_kernels():
        raise ZeroDivisionError
    safe_softmax(avg_pool(x, (2, 20)), -1)
    assert launches == {"safe_softmax": 1}
    whole_process.close()
    whole_process.close()
    assert tables() == before
    assert "Overriding" not in capfd.readouterr().err


def test_on_a_gpu_softmax_is_one_kernel(gpu):
    x = torch.randn(64, 12, 197, 197, device="cuda", dtype=torch.bfloat16)
    with eager_kernels():
        safe_softmax(x, -1)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            result = safe_softmax(x, -1)
            torch.cuda.synchronize()
    (kernel,) = (event.name for event in profiler.events() if event.device_type.name == "CUDA")
    assert kernel.startswith("triton")
    torch.testing.assert_close(result, safe_softmax(x.double(), -1).to(x.dtype))


@pytest.mark.parametrize("pool", [avg_pool, indexed_max_pool])
@pytest.mark.parametrize(("shape", "size"), [((8, 64, 65, 65), (6, 6)), ((4, 16, 15, 28, 28), (4, 6, 5))], ids=str)
def test_on_a_gpu_gradients_are_allowed_in_deterministic_mode_and_repeat(gpu, pool, shape, size):
    x = torch.randn(shape)
    with deterministic_mode(), eager_kernels():
        first, second = (evaluate(lambda x: pool(x, size), gpu.place(x), grad=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    gpu.compare(first, lambda x: pool(x, size), (x,), grad=True)
