"""Fixed pools and resizes at sizes whose plans the interpreter is too slow to reach."""

import copy

import pytest
import torch
import torch.nn.functional as F

from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import WORKLOADS
from tests.support.harness import channels_last, deterministic_mode, evaluate, with_specials

POOLS = [each for each in WORKLOADS + sweep(80, seed=2) if each.group == "fixed pool"]


@pytest.mark.parametrize("workload", POOLS, ids=lambda each: each.name)
def test_pools_with_ties_and_special_values(gpu, workload):
    small = workload.shrunk(3_000_000)
    gpu.check(small.window.__call__, with_specials(small.random(torch.device("cpu")) * 2, share=0.0005), grad=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.interpolate(x, (131, 97), mode="bilinear"),
        lambda x: F.interpolate(channels_last(x), scale_factor=2, mode="bicubic"),
        lambda x: F.interpolate(x, (17, 20), mode="bicubic", antialias=True),
        lambda x: F.interpolate(x[None], (9, 70, 70), mode="trilinear", align_corners=True),
        lambda x: F.max_pool3d(x, 3, 1, 1),
        lambda x: F.avg_pool3d(x, 3, 2, 1),
    ],
    ids=["bilinear", "bicubic", "antialiased", "trilinear", "max", "avg"],
)
def test_gradients_are_allowed_in_deterministic_mode_and_repeat(gpu, fn):
    x, compiled = torch.randn(4, 16, 48, 56), gpu.compile(fn)
    with deterministic_mode():
        first, second = (evaluate(compiled, gpu.place(x), grad=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, evaluate(fn, gpu.place(x), grad=True), atol=2e-5, rtol=1e-5)


def test_a_result_of_over_two_billion_elements(gpu):
    def fn(x):
        return F.max_pool2d(F.interpolate(x, scale_factor=4, mode="bilinear"), 3, 2, 1)

    x = torch.randn(33, 64, 256, 256, device="cuda", dtype=torch.float16)
    torch.testing.assert_close(gpu.compile(fn)(x)[-1:], fn(x[-1:]))


@pytest.mark.slow
def test_segformer_trains_to_the_same_bits_twice_and_follows_eager(gpu):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(
        depths=[1] * 4, num_labels=19, drop_path_rate=0.0, classifier_dropout_prob=0.0
    )
    start = transformers.SegformerForSemanticSegmentation(config).cuda().train()
    images = torch.randn(4, 3, 256, 256, device="cuda")
    labels = F.avg_pool2d(images[:, 0], 15, 1, 7).mul(60).add(9).clamp(0, 18).long()

    def train(wrap):
        model = copy.deepcopy(start)
        step, optimizer, losses = wrap(model), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
        for _ in range(20):
            optimizer.zero_grad()
            loss = step(pixel_values=images, labels=labels).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, list(model.parameters())

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, _ = train(lambda model: model)
        with deterministic_mode(), collecting_decisions() as decisions:
            compile = torch.compile(backend="inductor_ext", options={"compile_threads": 8})  # It has 150 kernels.
            (losses, first), (_, second) = train(compile), train(compile)
    assert (torch.ops.inductor_ext.resize.default, Choice.TILE_KERNEL) in {(each.op, each.choice) for each in decisions}
    assert all(map(torch.equal, first, second))
    assert losses == pytest.approx(expected, rel=1e-3)
    print(f"loss {losses[0]:.5f} to {losses[-1]:.5f}, and in eager {expected[0]:.5f} to {expected[-1]:.5f}")
    assert losses[-1] < 0.9 * losses[0]
