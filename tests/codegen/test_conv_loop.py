"""The C++ loop of depthwise filters."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import cpu_vec_isa

from inductor_ext._core.decisions import collecting_decisions
from inductor_ext.codegen.cpp import loop_buffer
from tests.ops.test_conv import conv
from tests.support.harness import FLOATS, channels_last, conv_operands, with_specials

pytestmark = pytest.mark.skipif(not cpu_vec_isa.pick_vec_isa(), reason="the loop needs vector instructions")

# Each case gives the taps, the stride, the padding and the dilation.
FILTERS = [(3, 2, 1, 1), (11, 1, 7, 1), (5, 3, 0, 2), (2, 20, 45, 1), (3, 4, 700, 700)]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(loop_buffer, "_LARGE", 0)


def choices(decisions):
    return [each.choice for each in decisions]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sampled(cpp="bfloat16")
@pytest.mark.parametrize("target", ["cpp"], indirect=True)
def test_rows_of_any_length_with_nan_and_infinities(target, dtype):
    def fn(x, weights, bias):
        return [
            conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation)
            for weight, (_, stride, padding, dilation) in zip(weights, FILTERS)
        ]

    compiled = target.compile(fn, dynamic=True, options={"cpp.threads": 3})
    weights = [conv_operands((), (7, 1, taps), dtype)[1] for taps, *_ in FILTERS]
    counters.clear()
    with collecting_decisions() as decisions:
        for length in (1024, 40, 25, 31, 32, 33, 257, 1025, 2049, 9001):
            x, _, bias = conv_operands((4, 7, length), (7, 1, 1), dtype)
            args = with_specials(x, 0.01), weights, bias
            target.compare(compiled(*args), fn, args)
    assert counters["stats"]["unique_graphs"] == 1
    assert choices(decisions) == ["C++ loop"] * len(FILTERS)


@pytest.mark.slow
def test_training_with_views_slices_and_a_constant_filter(cpp):
    def fn(x, weight):
        sliced = conv(F.pad(x[1], (4, 0)), weight, stride=2)[..., 5:-2]
        return sliced, conv(x[..., 3::2] * 2, x.new_ones(1, 1, 2).expand(3, 1, 2), stride=3)

    with collecting_decisions() as decisions:
        cpp.check(fn, *conv_operands((2, 3, 70), (3, 1, 3))[:2], grad=True)
    assert choices(decisions)[:2] == ["C++ loop"] * 2


@pytest.mark.slow
def test_it_leaves_what_fuses_or_is_in_vectors_already(cpp):
    def fn(x, last, weight, bias):
        looped = conv(x, weight), conv(x[..., :50], weight, padding=1).relu(), conv(x, weight, stride=2).relu()
        fused = conv(x, weight, bias).relu(), conv(x * 2, weight)
        return looped, fused, conv(x.float(), weight.float()), conv(last, weight, stride=2)

    x, *rest = conv_operands((2, 3, 300), (3, 1, 3), torch.float16)
    with collecting_decisions() as decisions:
        cpp.check(fn, x, channels_last(x), *rest)
    assert choices(decisions) == ["C++ loop"] * 3 + ["Inductor IR"] * 4
