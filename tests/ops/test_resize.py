"""``F.interpolate``, with its gradients."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import channels_last, evaluate, layout_of

# Each holds the size of the input, and the arguments.
RESIZES = {
    "bilinear_x2": ((2, 4, 6, 8), {"scale_factor": 2, "mode": "bilinear"}),
    "bilinear_x4_odd": ((1, 3, 3, 5), {"size": (12, 20), "mode": "bilinear"}),
    "bilinear_half": ((1, 4, 9, 16), {"scale_factor": 0.5, "mode": "bilinear"}),
    "bilinear_corners": ((2, 4, 5, 7), {"size": (10, 14), "mode": "bilinear", "align_corners": True}),
    "bilinear_mixed": ((1, 2, 11, 3), {"size": (4, 31), "mode": "bilinear"}),
    "bilinear_factor": ((1, 2, 7, 9), {"scale_factor": (1.7, 0.6), "mode": "bilinear"}),
    "bilinear_from_one": ((2, 4, 1, 1), {"size": (9, 70), "mode": "bilinear", "align_corners": True}),
    "bilinear_to_one": ((1, 2, 5, 6), {"size": (1, 1), "mode": "bilinear", "align_corners": True}),
    "bicubic_x2": ((1, 4, 5, 8), {"scale_factor": 2, "mode": "bicubic"}),
    "bicubic_x4_tiny": ((1, 2, 1, 2), {"scale_factor": 4, "mode": "bicubic"}),
    "bicubic_half": ((1, 2, 10, 7), {"scale_factor": 0.5, "mode": "bicubic"}),
    "bicubic_corners": ((1, 2, 4, 9), {"size": (7, 5), "mode": "bicubic", "align_corners": True}),
    "nearest_x2": ((2, 4, 4, 8), {"scale_factor": 2}),
    "nearest_odd": ((1, 4, 26, 2), {"size": (22, 82)}),
    "exact_quarter": ((1, 2, 9, 16), {"scale_factor": 0.25, "mode": "nearest-exact"}),
    "exact_odd": ((1, 4, 14, 2), {"size": (23, 141), "mode": "nearest-exact"}),
    "linear": ((2, 3, 17), {"size": 40, "mode": "linear"}),
    "nearest_1d": ((2, 3, 10), {"scale_factor": 3}),
    "trilinear_x2": ((1, 2, 3, 4, 4), {"scale_factor": 2, "mode": "trilinear"}),
    "trilinear_odd": ((1, 2, 3, 5, 4), {"size": (5, 5, 3), "mode": "trilinear", "align_corners": True}),
    "antialiased_linear": ((1, 3, 20, 31), {"size": (7, 6), "mode": "bilinear", "antialias": True}),
    "antialiased_cubic": ((1, 2, 40, 6), {"size": (2, 11), "mode": "bicubic", "antialias": True}),
    "antialiased_corners": ((1, 2, 9, 8), {"size": (1, 4), "mode": "bicubic", "antialias": True, "align_corners": True}),
}


def check(target, fn, *args, grad=True, **kwargs):
    """Compares with eager on the CPU in the same type, because float64 has other sources than float32."""
    run = target.run(fn, *args, grad=grad, **kwargs)
    expected = evaluate(fn, [each.detach().clone() for each in args], grad)
    torch.testing.assert_close([each.cpu() for each in run.outputs], expected, equal_nan=True, atol=1e-5, rtol=1e-5)
    for got, like in zip(run.outputs, evaluate(fn, target.place(*args), grad=False)):
        assert layout_of(got) == layout_of(like)
    return run


@pytest.mark.sampled(cpp="bilinear_(x2|factor)|bicubic_corners|odd|linear$", sycl="bilinear_factor|antialiased_cubic|exact_odd")
@pytest.mark.parametrize("name", RESIZES)
def test_values_and_gradients(any_target, name):
    size, options = RESIZES[name]
    x = torch.randn(size)
    check(any_target, lambda *inputs: [F.interpolate(each, **options) for each in inputs], x, channels_last(x))
