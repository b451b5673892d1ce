"""Depthwise filters at sizes whose plans the interpreter is too slow to reach, and in whole models."""

import copy

import pytest
import torch
import torch.nn.functional as F

from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import DEPTHWISE, WORKLOADS
from tests.support.harness import INF, NAN, channels_last, conv_operands

FILTERS = [each for each in WORKLOADS + sweep(36, seed=2) if each.group == DEPTHWISE]


@pytest.mark.parametrize("workload", FILTERS, ids=lambda each: each.name)
def test_filters_with_special_values(gpu, workload):
    conv, size = workload.depthwise, workload.shrunk(1_000_000).shape
    x, *rest = conv_operands(size, (size[1] * conv.multiplier, 1, *conv.taps), workload.dtype)
    x.view(-1)[[0, x.numel() // 2, -1]] = torch.tensor([INF, NAN, -INF], dtype=x.dtype)
    x = channels_last(x) if workload.channels_last else x
    gpu.check(conv.__call__, x, *rest, grad=True, dynamic=workload.dynamic)


def test_an_input_of_over_two_billion_elements(gpu):
    def fn(x, weight):
        return F.conv2d(x, weight, None, 2, 1, 1, 64)

    x = torch.zeros(33, 1024, 1024, 64, device="cuda", dtype=torch.float16).movedim(-1, 1)
    last, weight, _ = gpu.place(*conv_operands((1, 64, 8, 8), (64, 1, 3, 3), torch.float16))
    x[-1:, :, -8:, -8:] = last
    got = gpu.compile(fn)(x, weight.requires_grad_())
    expected = fn(x[-1:], weight)
    torch.testing.assert_close(got[-1:], expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (got, expected)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "is_trained"),
    [("mobilenetv2_100", {}, False), ("mobilenetv2_100", {}, True), ("convnext_tiny", {"depths": (1, 1, 2, 1)}, True)],
    ids=["mobilenet", "mobilenet gradients", "convnext gradients"],
)
def test_models_are_as_near_to_float64_as_eager(gpu, name, options, is_trained):
    """In MobileNet the norms keep their running statistics, which a first pass fills in."""
    extra = {"ls_init_value": 0.5} if options else {}
    model = pytest.importorskip("timm").create_model(name, **options, **extra).cuda()
    images = channels_last(torch.randn(8, 3, 96, 96, device="cuda"))
    with torch.no_grad():
        for _ in range(30):
            model(images)

    def results(model, wrap=lambda model: model):
        with torch.set_grad_enabled(is_trained):
            logits = wrap(model.eval())(images.to(next(model.parameters()).dtype))
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters())) if is_trained else []
        return [logits.detach(), *gradients]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), collecting_decisions() as decisions:
        ours = results(model, torch.compile(backend="inductor_ext", options={"compile_threads": 8}))
        eager, exact = results(model), results(copy.deepcopy(model).double())
    assert {each.choice for each in decisions if each.family == "depthwise"} == {Choice.TILE_KERNEL}
    errors = [max(float((a - b).norm() / b.norm()) for a, b in zip(got, exact, strict=True)) for got in (ours, eager)]
    print(f"{name}: largest relative error {errors[0]:.1e}, and in eager {errors[1]:.1e}")
    assert errors[0] < max(4 * errors[1], 1e-5)
