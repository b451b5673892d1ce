"""Random ranks, sizes, strides, types and special values, forward and backward, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note
from hypothesis import strategies as st

from tests.support.harness import FLOATS, POOLS, channels_last, conv_operands, safe_softmax, with_specials


@st.composite
def tensors(draw, shape):
    torch.manual_seed(draw(st.integers(0, 1000)))
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.sampled_from([1, 1, 2]))
    stored = torch.randn([shape[dim] for dim in order] + [step], dtype=draw(st.sampled_from(FLOATS)))
    if draw(st.booleans()):
        with_specials(stored, draw(st.sampled_from([0.01, 0.2])))
    return stored[..., -1].permute([order.index(dim) for dim in range(len(shape))])


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.sampled(cpp="indexed", sycl="avg|indexed")
@given(data=st.data())
def test_pools(any_target, pool, data):
    rank = data.draw(st.integers(1, 3))
    extents = st.integers(1, {1: 300, 2: 40, 3: 12}[rank])
    batch = data.draw(st.lists(st.sampled_from([2, 1, 3, 8]), min_size=1, max_size=2))
    x = data.draw(tensors(batch + data.draw(st.lists(extents, min_size=rank, max_size=rank))))
    size = data.draw(st.tuples(*[st.integers(1, 9)] * rank))
    note(f"{x.shape}, strides {x.stride()}, {x.dtype}")
    any_target.check(lambda x: pool(x, size), x, grad=True, dynamic=data.draw(st.sampled_from([False, False, True])))


@pytest.mark.slow
@given(data=st.data())
def test_softmax(any_target, data):
    shape = data.draw(st.lists(st.integers(1, 6), max_size=3))
    dim = data.draw(st.integers(0, len(shape)))
    shape.insert(dim, data.draw(st.integers(1, 3000)))
    x = data.draw(tensors(shape))
    note(f"{x.shape}, strides {x.stride()}, {x.dtype}")
    # A half-precision gradient is computed from the rounded output, in eager too, so float64 is no reference for it.
    grad = x.dtype in (torch.float32, torch.float64)
    any_target.check(
        lambda x: safe_softmax(x, dim), x, grad=grad, dynamic=data.draw(st.sampled_from([False, False, True]))
    )


@pytest.mark.slow
@given(data=st.data())
def test_conv1d(any_target, data):
    groups, inputs, outputs, stride, dilation = (data.draw(st.sampled_from([2, 1, 3])) for _ in range(5))
    taps, padding = data.draw(st.integers(1, 11)), data.draw(st.integers(0, 12))
    length = max(dilation * (taps - 1) + 1 - 2 * padding, 1) + data.draw(st.integers(0, 40))
    dtype = data.draw(st.sampled_from(FLOATS))
    x, *rest = conv_operands((2, groups * inputs, length), (groups * outputs, inputs, taps), dtype)
    x = channels_last(x) if data.draw(st.booleans()) else x
    dynamic = data.draw(st.sampled_from([False, False, True]))
    any_target.check(
        lambda *args: F.conv1d(*args, stride, padding, dilation, groups), x, *rest, grad=True, dynamic=dynamic
    )


@pytest.mark.slow
@pytest.mark.sampled(cpp="no case, since it calls the library")
@given(data=st.data())
def test_depthwise(any_target, data):
    rank = data.draw(st.sampled_from([2, 2, 3]))

    def for_each_axis(values):
        return data.draw(st.lists(values, min_size=rank, max_size=rank))

    taps, padding = for_each_axis(st.integers(1, {2: 9, 3: 3}[rank])), for_each_axis(st.integers(0, 5))
    stride, dilation = (for_each_axis(st.sampled_from([2, 1, 1, 3])) for _ in range(2))
    spare = for_each_axis(st.integers(0, {2: 14, 3: 4}[rank]))
    plane = [max(gap * (n - 1) + 1 - 2 * pad, 1) + more for n, pad, gap, more in zip(taps, padding, dilation, spare)]
    batch, channels, multiplier = (data.draw(st.sampled_from(each)) for each in ([2, 1], [4, 1, 3, 6], [1, 1, 2]))
    x = data.draw(tensors([batch, channels, *plane]))
    x.copy_((x * 4).round() / 8)
    _, *rest = conv_operands([], (channels * multiplier, 1, *taps), x.dtype)
    note(f"{x.shape}, strides {x.stride()}, {x.dtype}")
    conv, dynamic = getattr(F, f"conv{rank}d"), data.draw(st.sampled_from([False, False, True]))
    any_target.check(
        lambda *args: conv(*args, stride, padding, dilation, channels), x, *rest, grad=True, dynamic=dynamic
    )
