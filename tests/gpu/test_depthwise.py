"""Depthwise filters at sizes whose plans the interpreter is too slow to reach, and in whole models."""

import copy

import pytest
import torch
import torch.nn.functional as F

from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import DEPTHWISE, WORKLOADS
from tests.support.harness import INF, NAN, channels_last, conv_operands

FILTERS = [each for each in WORKLOADS + sweep(48, seed=2) if each.group == DEPTHWISE]
# Each case gives the options of the model, its type, and whether its gradients are compared. Those of MobileNet need
# float64, because in float32 one rounding at the kink of a ReLU changes them far more than any kernel's error.
MODELS = {
    "mobilenet": ({"model_name": "mobilenetv2_100"}, torch.float32, False),
    "mobilenet gradients": ({"model_name": "mobilenetv2_100"}, torch.float64, True),
    "convnext": ({"model_name": "convnext_tiny", "depths": (1, 1, 2, 1), "ls_init_value": 0.5}, torch.float32, True),
}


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
@pytest.mark.parametrize("name", MODELS)
def test_models_are_as_near_to_float64_as_eager(gpu, name):
    """The batch norms use running statistics, which some passes in training mode first fill in."""
    options, dtype, is_trained = MODELS[name]
    model = pytest.importorskip("timm").create_model(**options).to("cuda", dtype)
    images = channels_last(torch.randn(8, 3, 96, 96, device="cuda", dtype=dtype))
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
