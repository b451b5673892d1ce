"""What only a GPU can show. Triton and ptxas have each miscompiled kernels that the interpreter ran correctly."""

import random
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.support import sm90
from tests.support.harness import (
    AWKWARD,
    FLOATS,
    POOLS,
    avg_pool,
    channels_last,
    conv_operands,
    deterministic_mode,
    indexed_max_pool,
    max_pool,
    python,
    safe_softmax,
    with_specials,
)


@pytest.mark.parametrize("seed", range(120))
def test_pools_of_realistic_size(gpu, seed):
    """Large enough for the launch plans that fill a device, which small inputs never get."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    plane = [draw.randint(*{1: (20, 3000), 2: (5, 130), 3: (4, 30)}[rank]) for _ in range(rank)]
    size = tuple(draw.choice([1, 2, 3, 6, 7, 12, max(extent // 3, 1), extent + 3]) for extent in plane)
    channels = draw.choice([3, 21, 64, 96])
    batch = max(draw.choice([10**5, 10**7]) // (channels * max(torch.Size(plane).numel(), torch.Size(size).numel())), 1)
    x = torch.randn(batch, channels, *plane, dtype=draw.choice(FLOATS))
    x = with_specials(x, 0.001) if draw.random() < 0.3 else x
    x = channels_last(x) if draw.random() < 0.4 else x
    gpu.check(lambda x: POOLS[seed % 3](x, size), x, grad=True, dynamic=draw.random() < 0.25)


@pytest.mark.parametrize("seed", range(24))
def test_inlined_gradients_under_every_config_that_autotuning_may_pick(gpu, monkeypatch, seed):
    def fn(x):
        return avg_pool(x * 2, size), max_pool(x * 2, fine), safe_softmax(x, -1) if seed % 2 else x

    draw = random.Random(seed)
    plane = (20, 30) if seed < 2 else (draw.randint(7, 60), draw.randint(7, 60))
    size, fine = (3, 4) if seed < 2 else (draw.randint(2, 7), draw.randint(2, 7)), [each - 2 for each in plane]
    x = torch.randn(2, 3, *plane)
    x = channels_last(x) if seed % 3 == 2 else x
    for turn in range(3):

        def timings(self, *args, turn=turn, **kwargs):
            return {each: (number - turn) % len(self.launchers) for number, each in enumerate(self.launchers)}

        monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", timings)
        torch._inductor.codecache.PyCodeCache.cache_clear()
        torch._inductor.async_compile.CompiledTritonKernels.cache_clear()
        gpu.check(fn, x, grad=True, options={"autotune_local_cache": False})


@pytest.mark.parametrize("seed", range(40))
def test_softmax_of_realistic_size(gpu, seed):
    draw = random.Random(seed)
    length = int(2 ** draw.uniform(1, 17)) // (multiple := draw.choice([1, 8])) * multiple + multiple
    inner = draw.choice([1, 1, 1, 3, 64])
    outer = max(draw.choice([10**5, 10**7]) // (length * inner), 2)
    x = torch.randn(outer, length, inner, dtype=draw.choice(FLOATS))
    x[1] = float("-inf")
    gpu.check(lambda x: safe_softmax(x, 1), x, dynamic=draw.random() < 0.25)


@pytest.mark.parametrize("seed", range(24))
def test_depthwise_rows_of_odd_length_between_pointwise_ops(gpu, seed):
    def fn(x, weight, bias):
        y = F.conv1d(x.mT * 2 if is_last else x * 2, weight, bias, stride, padding, 1, 24)[..., :length].relu()
        return y.mT.contiguous() if is_last else y

    draw = random.Random(seed)
    taps, stride, length = draw.choice([2, 3, 4, 7, 15, 31]), draw.choice([1, 1, 2]), draw.randint(130, 3000)
    padding, is_last = draw.choice([0, taps // 2, taps - 1]), seed % 3 == 0
    x, *rest = conv_operands((5, 24, length), (24, 1, taps), draw.choice(FLOATS))
    x = with_specials(x, 0.001)
    gpu.check(fn, x.mT.contiguous() if is_last else x, *rest, dynamic=draw.random() < 0.3)


@pytest.mark.parametrize("seed", range(8))
def test_dense_filters_that_the_library_gets_with_channels_last(gpu, seed):
    def fn(x, weight, bias):
        return F.conv1d(x.relu() if seed % 2 else x, weight, bias if seed % 4 < 2 else None, stride, padding, dilation)

    draw = random.Random(seed)
    taps, stride, dilation, padding = (draw.choice(each) for each in ([1, 3, 7], [1, 2], [1, 3], [0, 2]))
    sizes = (draw.choice([1, 3]), 264, draw.randint(30, 500)), (40, 264, taps), (40,)
    x, *rest = (torch.randint(-1, 2, size).half() for size in sizes)  # Their sums are exact.
    run = gpu.check(fn, channels_last(x) if seed >= 4 else x, *rest)
    is_plain_product = (taps, stride, padding) == (1, 1, 0) and seed < 4
    assert (f"stride=(1, {stride})" in run.code) != is_plain_product


@pytest.mark.parametrize("seed", range(48))
def test_convolutions_of_realistic_size(gpu, seed):
    draw = random.Random(seed)
    groups, inputs, outputs = draw.choice(
        [(64, 1, 1), (96, 1, 1), (37, 1, 2), (1, 1, 48), (2, 3, 5), (3, 2, 8), (1, 20, 136)]
    )
    taps, dilation = draw.choice([1, 3, 4, 4, 7, 15, 31, 40]), draw.choice([1, 1, 1, 2, 8])
    stride, padding = draw.choice([1, 1, 1, 2, 5]), draw.choice([0, (taps - 1) * dilation // 2, taps - 1])
    length = draw.choice([320, 1000, 777, 4096])
    dtype = draw.choice(FLOATS if inputs < 20 else FLOATS[:2])
    x, *rest = conv_operands((3, groups * inputs, length), (groups * outputs, inputs, taps), dtype)
    x = channels_last(x) if draw.random() < 0.4 else x
    dynamic = draw.random() < 0.25
    gpu.check(
        lambda *args: F.conv1d(*args, stride, padding, dilation, groups), x, *rest, grad=inputs < 20, dynamic=dynamic
    )


@pytest.mark.parametrize("shape", [(700, 3), (64, 5, 9), (300, 3000), (200, 40000), (6, 70001)], ids=str)
def test_softmax_in_place(gpu, shape):
    run = gpu.check(lambda x: safe_softmax(x.cumsum(0), 1), torch.randint(-2, 3, shape) / 8)
    assert "in_out_ptr" in "".join(sm90.tile_kernels(run.code))


def needs_memory(gibibytes):
    if torch.cuda.get_device_properties(0).total_memory < gibibytes << 30:
        pytest.skip(f"needs a GPU with {gibibytes} GiB")


@pytest.mark.parametrize("op", [*POOLS, safe_softmax], ids=lambda op: op.__name__)
def test_more_than_2_to_the_31_elements(gpu, op):
    needs_memory(60)

    def fn(x):
        return op(x, -1 if op is safe_softmax else (6, 5))

    x = torch.randn(4100, 128, 65, 65, dtype=torch.float16, device="cuda", requires_grad=op is not safe_softmax)
    assert x.numel() > 2**31
    outputs = torch.utils._pytree.tree_leaves(gpu.compile(fn)(x))
    if x.requires_grad:
        outputs += torch.autograd.grad(outputs[0], x, torch.ones_like(outputs[0]))
    for image in (0, 3970, 3971, 4099):  # Element 2**31 is in image 3970.
        piece = x[image].detach().cpu().double().requires_grad_(x.requires_grad)
        expected = torch.utils._pytree.tree_leaves(fn(piece))
        if x.requires_grad:
            expected += torch.autograd.grad(expected[0].sum(), piece)
        for got, want in zip(outputs, expected, strict=True):
            torch.testing.assert_close(got[image].cpu(), want.to(got.dtype))
    del x, outputs, got
    torch.cuda.empty_cache()


def test_one_plane_of_more_than_2_to_the_31_elements(gpu):
    needs_memory(60)
    x = torch.zeros(1, 1, 46400, 46400, dtype=torch.float16, device="cuda")
    x[0, 0, -1, -2] = x[0, 0, 5, 7] = 1
    values, indices = gpu.compile(lambda x: indexed_max_pool(x, (3, 1)))(x)
    assert values.flatten().tolist() == [1, 0, 1]
    assert indices.flatten().tolist() == [5 * 46400 + 7, 15466 * 46400, 46400**2 - 2]
    del x
    torch.cuda.empty_cache()


class PyramidNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16 * (1 + 4 + 9 + 36 + 25), 10)

    def forward(self, images):
        features = self.stem(images)
        levels = [avg_pool(features, (bins, bins)) for bins in (1, 2, 3, 6)] + [max_pool(features, (5, 5))]
        return self.head(torch.cat([level.flatten(1) for level in levels], 1))


def train(compile):
    torch.manual_seed(0)
    model = PyramidNet().cuda()
    images, labels = torch.randn(16, 3, 67, 71, device="cuda"), torch.randint(10, (16,), device="cuda")
    optimizer, step, losses = torch.optim.SGD(model.parameters(), lr=2e-4), compile(model), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = F.cross_entropy(step(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def test_deterministic_training_repeats_bit_for_bit_and_follows_eager(gpu):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        eager_losses, _ = train(lambda model: model)
        with deterministic_mode():
            losses, weights = train(gpu.compile)
            torch.compiler.reset()
            _, weights_again = train(gpu.compile)
    torch.testing.assert_close(weights, weights_again, rtol=0, atol=0)
    assert losses == pytest.approx(eager_losses, rel=1e-4)
    assert losses[-1] < losses[0]


def test_reduce_overhead_mode_replays_our_kernels(gpu):
    def fn(x):
        return safe_softmax(avg_pool(x, (3, 5)), -1)

    compiled = torch.compile(fn, backend="inductor_ext", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        x = torch.randn(2, 3, 20, 27, device="cuda")
        torch.testing.assert_close(compiled(x), fn(x))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


TRAPPING = """
    import sys, torch
    from torch._dynamo.utils import counters

    def fn(x, table, i):
        torch._assert_async((x < 9).all(), "passes")
        torch._assert_async((x > 0).all(), sys.argv[1])
        assert x.isfinite().all(), "fails later"
        y = x.log()
        assert y.sum() > 0, "fails last"
        return y, table[i]

    compiled = torch.compile(fn, backend="inductor_ext", fullgraph=True, options=eval(sys.argv[2]))
    x, table, i = torch.full((1 << 20,), 2.0).cuda(), torch.ones(4).cuda(), torch.tensor([3]).cuda()
    for _ in range(3):
        compiled(x, table, i)
    x[0], x[5000:], i[0] = float("-inf"), -1, 99
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    print("skips:", counters["inductor"]["cudagraph_skips"], flush=True)
    compiled(x, table, i)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize("options", [{}, {"triton.cudagraphs": True}, {"assert_indirect_indexing": False}], ids=str)
def test_by_default_a_failure_is_one_device_assert_with_no_sync(gpu, tmp_path, options):
    (script := tmp_path / "trapping.py").write_text(textwrap.dedent(TRAPPING))
    done = python(str(script), AWKWARD, options, check=False)
    output = done.stdout + done.stderr
    assert "skips: 0" in done.stdout, output
    assert "device-side assert triggered" in done.stderr
    assert output.count("Assertion `") == 1
    assert f"Assertion `{AWKWARD} ({script}:7)` failed" in output.replace("next\n\t", "next\r\t")


def test_raise_mode_syncs_once_and_survives_under_reduce_overhead(gpu, monkeypatch):
    def fn(x):
        torch._assert_async((x > 0).all(), "not positive")
        torch._assert_async(x.sum() > 1, "too small")
        return x.log()

    monkeypatch.setenv("INDUCTOR_EXT_ASSERTS", "raise")
    compiled, x = torch.compile(fn, backend="inductor_ext", mode="reduce-overhead"), torch.rand(9999).cuda() + 1
    for _ in range(4):
        torch.testing.assert_close(compiled(x), x.log())
        with pytest.raises(RuntimeError, match="not positive"):
            compiled(-x)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(match="synchronizing") as syncs:
            compiled(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(syncs) == 1
