"""Depthwise conv2d and conv3d against eager."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import inductor_ext
from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext._reports import snapshot
from inductor_ext.codegen.triton.depthwise.shape import DepthwisePlan
from inductor_ext.lowerings.depthwise import ops
from inductor_ext.lowerings.depthwise import triton as depthwise_launch
from tests.support import sm90
from tests.support.harness import (
    FLOATS,
    INF,
    NAN,
    channels_last,
    conv_operands,
    deterministic_mode,
    evaluate,
    sm90_builds,
)

# Each case gives the sizes of the input and of the weight, and the options.
SHAPES = {
    "plain": ((2, 8, 9, 12), (8, 1, 3, 3), {"padding": 1}),
    "multiplier": ((2, 4, 9, 11), (8, 1, 3, 5), {"padding": (2, 3), "stride": 2, "dilation": (2, 1)}),
    "many filters": ((1, 2, 4, 4), (34, 1, 3, 3), {}),
    "video": ((2, 4, 3, 6, 8), (4, 1, 3, 3, 3), {"padding": 1, "stride": (1, 2, 2)}),
    "large": ((1, 2, 9, 12), (2, 1, 13, 13), {"padding": 6}),
    "dilated": ((1, 4, 14, 16), (4, 1, 3, 3), {"padding": 5, "dilation": 5}),
    "even, same": ((1, 2, 5, 6), (2, 1, 2, 4), {"padding": "same"}),
    "large stride": ((1, 2, 20, 21), (2, 1, 3, 10), {"stride": 9}),
    "unbatched": ((3, 5, 6), (3, 1, 2, 2), {}),
    "one output": ((1, 1, 3, 3), (1, 1, 3, 3), {}),
}
LAYOUTS = {"planar": torch.clone, "last": channels_last}


@pytest.fixture(params=["triton", "sycl"])
def target(request):
    """The targets that compute these filters themselves."""
    return request.getfixturevalue(request.param)


def conv(x, weight, bias=None, **options):
    rank = weight.dim() - 2
    return getattr(F, f"conv{rank}d")(x, weight, bias, groups=x.shape[-rank - 1], **options)


def activated(x, norm):
    return F.relu6(F.batch_norm(x, *norm))


def norm_of(channels):
    return list(torch.rand(4, channels) + 0.5)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled(interpreter="multiplier|video|stride", sycl="multiplier")
def test_shapes_in_both_layouts_forward_and_backward(target, name):
    size, weight_size, options = SHAPES[name]
    (x, *rest), (y, *others) = conv_operands(size, weight_size), conv_operands(size, weight_size)

    def fn(first, second):
        return conv(*first, **options), conv(*second[:2], **options)

    run = target.check(fn, [x, *rest], [channels_last(y), others[0]], grad=True)
    assert "convolution(" not in run.code
    assert run.fallbacks == []
    assert "atomic_add(" not in run.code


@pytest.mark.slow
def test_dtypes(target):
    operands = [conv_operands((2, 4, 4, 8), (4, 1, 3, 3), dtype) for dtype in FLOATS]
    operands += [[channels_last(x), *rest] for x, *rest in operands[:2]]
    target.check(lambda *each: [conv(*args, padding=1) for args in each], *operands, grad=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_mobilenets_filter_is_one_kernel_with_its_pad_norms_activations_and_residual(triton, layout, dynamic):
    def fn(x, weight, first, second, residual):
        return activated(conv(F.pad(activated(x, first), (0, 1, 0, 1)), weight, stride=2), second) + residual

    (x, weight, _), residual = conv_operands((2, 8, 10, 12), (8, 1, 3, 3)), torch.randn(2, 8, 5, 6)
    x, residual = map(LAYOUTS[layout], (x, residual))
    assert triton.check(fn, x, weight, norm_of(8), norm_of(8), residual, dynamic=dynamic).kernels == [1]


@pytest.mark.parametrize("activation", [F.relu6, F.hardswish, F.silu], ids=lambda each: each.__name__)
def test_at_a_real_size_it_is_one_kernel_that_works_out_each_norm_once(activation):
    def fn(x, weight, first, second):
        return activation(F.batch_norm(conv(activation(F.batch_norm(x, *first)), weight, padding=1), *second))

    x, weight, _ = conv_operands((16, 96, 28, 28), (96, 1, 3, 3), torch.bfloat16)
    norms = [[each.bfloat16() for each in norm_of(96)] for _ in range(2)]
    code = inductor_ext.generated_code(fn, channels_last(x), weight, *norms)
    assert code.count(".run(") == 1
    assert code.count("sqrt") == 2


def test_a_costly_producer_of_a_large_filter_is_stored_first():
    x, weight, _ = conv_operands((8, 32, 56, 56), (32, 1, 21, 21))
    code = inductor_ext.generated_code(lambda x, weight: conv(F.gelu(x), weight, padding=10), x, weight)
    assert (code.count(".run("), code.count("erf(")) == (2, 1)


def test_tokens_viewed_as_an_image_are_not_copied(triton):
    def fn(tokens, weight, bias):
        return F.gelu(conv(tokens.mT.unflatten(2, (5, 7)), weight, bias, padding=1).flatten(2).mT)

    assert triton.check(fn, *conv_operands((3, 35, 10), (20, 1, 3, 3))).kernels == [1]


def test_a_consumer_that_transposes_has_a_kernel_of_its_own(triton):
    x, *rest = conv_operands((2, 8, 6, 8), (8, 1, 3, 3))
    assert triton.check(lambda *args: conv(*args).sin().contiguous(), channels_last(x), *rest).kernels == [2]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_result_overwrites_an_input_that_other_threads_still_read(triton, layout):
    def fn(x, weight, bias):
        y = x.cumsum(0)
        return x.add_(conv(x, weight, bias, padding=1)), conv(y, weight, padding=1) + y

    x, *rest = conv_operands((2, 4, 20, 24), (4, 1, 3, 3))
    triton.check(fn, LAYOUTS[layout](x), *rest)


@pytest.mark.slow
def test_pads_are_absorbed_in_training_or_left_whole(triton):
    def fn(x, weight, bias):
        others = F.pad(x, (1, 1), value=1.0), F.pad(x, (-1, 2, 1, 0)), F.pad(x, (1, 1, 1, 1), "reflect")
        return [conv(each, weight, bias, stride=(1, 2)) for each in (F.pad(x, (2, 1, 0, 3)), *others)]

    x, *rest = conv_operands((2, 2, 4, 8), (2, 1, 3, 3))
    triton.check(fn, x, *rest, grad=True)
    # The backward is the input gradient, the weight gradient and the sum of its parts.
    assert triton.check(lambda x, w: conv(F.pad(x, (2, 1, 0, 3)), w), x, rest[0], grad=True).kernels == [1, 3]


@pytest.mark.parametrize("trained", ["input", "weight", "bias"])
def test_each_gradient_alone(triton, trained):
    operands = dict(zip(["input", "weight", "bias"], conv_operands((2, 3, 4, 5), (3, 1, 3, 3))))

    def fn(*args):
        return conv(*(each if name == trained else each.detach() for name, each in zip(operands, args)))

    def gradient(fn, args):
        leaf = dict(zip(operands, args))[trained].requires_grad_()
        return torch.autograd.grad(fn(*args).sum(), leaf)[0].cpu()

    torch.testing.assert_close(
        gradient(triton.compile(fn), triton.place(*operands.values())), gradient(fn, operands.values())
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(sycl="last")
def test_a_nan_or_an_infinity_reaches_only_what_it_does_in_eager(target, layout):
    x, weight, _ = conv_operands((2, 4, 11, 13), (4, 1, 3, 5))
    x[0, 0, 5, 6], x[1, 1, 0, 0], x[1, 2, -1, -1] = NAN, INF, -INF
    run = target.check(lambda *args: conv(*args, stride=(1, 2)), LAYOUTS[layout](x), weight, grad=True)
    assert (~run.outputs[0].isfinite()).sum() == 3 * 3 + 2
    assert (~run.outputs[2][1:].isfinite()).sum() == 2


def test_an_infinite_gradient_reaches_only_the_inputs_in_its_window(triton):
    def fn(grad, x, weight):
        geometry = [2, 3], [1, 1], [1, 1], False, [0, 0], 4
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, False, False])[0]

    (x, weight, _), grad = conv_operands((2, 4, 9, 10), (4, 1, 3, 3)), torch.ones(2, 4, 5, 4)
    grad[1, 2, 2, 1] = INF
    assert (~triton.check(fn, grad, x, weight).outputs[0].isfinite()).sum() == 3 * 3


PLANS = {
    "ragged": ("planar", 1, DepthwisePlan((4, 4), (1, 1), chunk=4, parts=2)),
    "whole rows in a loop": ("planar", 2, DepthwisePlan((2, 12), (1, 1), looped=(0,), chunk=2, warps=1, parts=3)),
    "two loops": ("last", 2, DepthwisePlan((2, 2), (1, 1), looped=(0, 1), lanes=2, columns=2, transposes_weights=True)),
    "spaced": ("last", 1, DepthwisePlan((2, 4), (2, 2), lanes=4, columns=1, warps=2, parts=5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
def test_any_plan_is_right_and_builds(triton, monkeypatch, assert_builds, name):
    layout, stride, plan = PLANS[name]
    for planner in ("plan_filter", "plan_weight_gradient"):
        monkeypatch.setattr(depthwise_launch, planner, lambda shape: (plan, 0.0))
    x, *rest = conv_operands((3, 4, 9, 12), (8, 1, 5, 3))
    x[0, 1, -1, -1] = INF
    run = triton.check(
        lambda *args: conv(*args, stride=stride, padding=(3, 2), dilation=2), LAYOUTS[layout](x), *rest, grad=True
    )
    assert_builds(run.code)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_thread_keeps_its_patch_in_its_own_registers(triton, tmp_path, layout):
    """If Triton gave the tiles another layout, it would move every element through shared memory or shuffles."""
    x, weight, bias = conv_operands((2, 8, 16, 16), (8, 1, 5, 5), torch.bfloat16)
    run = triton.check(lambda *args: conv(*args, padding=2).relu(), LAYOUTS[layout](x), weight, bias)
    (build,) = sm90_builds(sm90.tile_kernels(run.code), tmp_path)
    assert not re.search(r"st\.shared|stmatrix|shfl", build.ptx)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "taps"), [((8, 64, 56, 56), (31, 31)), ((2, 32, 24, 24, 24), (9, 9, 9))])
def test_a_large_filter_has_little_code_which_equal_layers_share(size, taps):
    def fn(x, *weights):
        for weight in weights:
            x = conv(x, weight, padding=taps[0] // 2)
        return x

    operands = [torch.zeros(each, requires_grad=True) for each in (size, *[(size[1], 1, *taps)] * 3)]
    code = inductor_ext.generated_code(fn, *operands, backward=True)
    assert (code.count(".run("), code.count("# inductor_ext:")) == (12, 4)
    assert code.count("\n") < 6000


@pytest.mark.slow
def test_training_repeats_bit_for_bit_over_many_sizes_with_few_graphs(target):
    def fn(x, weight, bias):
        return conv(x, weight, bias, stride=2, padding=1).relu()

    counters.clear()
    compiled = target.compile(fn)
    with deterministic_mode():
        for batch, *plane in ((2, 8, 9), (3, 10, 7), (5, 3, 24), (2, 17, 4)):
            x, *rest = conv_operands((batch, 4, *plane), (4, 1, 3, 3))
            args = channels_last(x), *rest
            first, second = (evaluate(compiled, target.place(*args), grad=True) for _ in range(2))
            torch.testing.assert_close(first, second, rtol=0, atol=0)
            target.compare(first, fn, args, grad=True)
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.slow
def test_a_half_precision_weight_gradient_builds_without_aborting_llvm(monkeypatch, tmp_path):
    """Triton 3.6 aborts on this plan if LLVM can see the multiply-adds."""
    pytest.importorskip("triton")
    plan = DepthwisePlan((14, 2), (1, 1), chunk=2, warps=1, parts=8)
    monkeypatch.setattr(depthwise_launch, "plan_weight_gradient", lambda shape: (plan, 0.0))
    monkeypatch.setattr(snapshot, "stable_text", lambda modules: modules[-1].source)
    x, weight = torch.zeros(128, 384, 14, 14).half(), torch.zeros(384, 1, 7, 7).half().requires_grad_()
    code = inductor_ext.generated_code(lambda *args: conv(*args, padding=3), x, weight, backward=True)
    assert all(build.cubin for build in sm90_builds(sm90.tile_kernels(code), tmp_path))
    assert "fma.rn.f32" in code


def reasons_for_stock(target, fn, *args, **kwargs):
    with collecting_decisions() as decisions:
        run = target.check(fn, *args, **kwargs)
    assert run.tile_kernels == []
    assert {(each.family, each.choice) for each in decisions} == {("depthwise", Choice.STOCK)}
    return [reason[:24] for reason in dict.fromkeys(each.reason for each in decisions)]


@pytest.mark.slow
def test_what_stays_with_stock_says_why(triton, cpp):
    def fn(x, weight, bias):
        return conv(x[:, :1], weight, bias), F.conv_transpose2d(x, weight[:2], groups=2), conv(x[:0], weight[:2])

    operands = conv_operands((2, 2, 5, 5), (32, 1, 3, 3))
    assert reasons_for_stock(triton, fn, *operands) == [
        "with one input channel a",
        "it is transposed",
        "the input or the weight ",
    ]
    assert reasons_for_stock(cpp, conv, *operands) == ["without Triton, SYCL or "]


def test_disabling_gives_stocks_code_and_leaves_conv1d_alone(triton):
    args, options = conv_operands((2, 3, 5, 5), (3, 1, 2, 2)), {"ext.disable": "depthwise"}
    assert reasons_for_stock(triton, conv, *args, grad=True, options=options) == ["its family is disabled"]
    assert triton.run(conv, *conv_operands((2, 3, 9), (3, 1, 2)), options=options).tile_kernels == ["conv1d"]


def test_one_stride_stands_for_every_axis(triton):
    def fn(*operands):
        return torch.ops.aten.convolution(*operands, [2], [1], [1], False, [0], 3)

    assert triton.check(fn, *conv_operands((2, 3, 5, 5), (3, 1, 2, 2))).tile_kernels == ["depthwise"]


def test_our_ops_mean_the_same_in_aten():
    x, weight, bias = (each.requires_grad_() for each in conv_operands((2, 3, 7, 8), (6, 1, 3, 2)))
    expected = conv(F.pad(x, (-1, 3, 2, 0)), weight, bias, stride=(2, 3), dilation=(1, 2))
    grad, geometry = torch.randn_like(expected), ([2, 3], [2, -1], [1, 2], False)
    with torch.no_grad():
        got = (
            ops.depthwise(x, weight, bias, expected.shape[2:], *geometry),
            ops.input_gradient(grad, weight, 3, x.shape[2:], *geometry),
            *ops.weight_gradient(grad, x, weight.shape[2:], *geometry),
        )
    torch.testing.assert_close(got, (expected, *torch.autograd.grad(expected, (x, weight, bias), grad)))
