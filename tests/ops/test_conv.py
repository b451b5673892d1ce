"""1-d convolutions against eager."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from inductor_ext import generated_code
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext.codegen.triton.conv.plan import ConvPlan, GemmPlan
from inductor_ext.lowerings.conv import cases
from inductor_ext.lowerings.conv import triton as conv_launch
from tests.support.harness import FLOATS, INF, NAN, channels_last, conv_operands, deterministic_mode, evaluate

# Each case gives the sizes of the input and of the weight, and the options.
SHAPES = {
    "depthwise": ((2, 3, 40), (3, 1, 4), {"padding": 3}),
    "long filter": ((2, 3, 37), (3, 1, 31), {"padding": "same"}),
    "even filter, same": ((1, 2, 9), (2, 1, 4), {"padding": "same", "dilation": 3}),
    "multiplier": ((2, 3, 21), (6, 1, 3), {"stride": 2, "dilation": 2}),
    "stem": ((2, 1, 83), (9, 1, 5), {"stride": 5}),
    "groups": ((2, 4, 18), (6, 2, 3), {"stride": 3, "padding": 4}),
    "groups that share a tile": ((1, 4, 19), (16, 2, 2), {}),
    "unbatched": ((3, 11), (3, 1, 2), {}),
    "one output": ((1, 1, 3), (1, 1, 3), {}),
}
LAYOUTS = {"dense": torch.clone, "nlc": lambda x: x.mT.contiguous().mT}


def conv(x, weight, bias=None, **options):
    return F.conv1d(x, weight, bias, groups=x.shape[-2] // weight.shape[1], **options)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled(cpp="depthwise|groups$", sycl="long|multiplier|one output")
def test_shapes_in_both_layouts_forward_and_backward(any_target, name):
    size, weight_size, options = SHAPES[name]
    (x, *rest), (y, *others) = conv_operands(size, weight_size), conv_operands(size, weight_size)

    def fn(first, second):
        return conv(*first, **options), conv(*second[:2], **options)

    run = any_target.check(fn, [x, *rest], [LAYOUTS["nlc"](y), others[0]], grad=True)
    assert "convolution(" not in run.code
    assert run.fallbacks == []
    assert "atomic_add(" not in run.code


@pytest.mark.slow
def test_dtypes(any_target):
    operands = [conv_operands((2, 3, 48), (3, 1, 5), dtype) for dtype in FLOATS]
    any_target.check(lambda *each: [conv(*args, padding=2) for args in each], *operands, grad=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.sampled(cpp="static-nlc", sycl="dynamic-dense")
def test_mambas_causal_filter_fuses_with_its_gate(any_target, layout, dynamic):
    def sliced(x, weight, bias):
        return F.silu(conv(x, weight, bias, padding=3)[..., : x.shape[2]]) * x

    def padded(x, weight, bias):
        return F.silu(conv(F.pad(x * 2, (3, 0)), weight, bias))

    x, *rest = conv_operands((2, 12, 24), (12, 1, 4))
    for fn in (sliced, padded):
        run = any_target.check(fn, LAYOUTS[layout](x), *rest, dynamic=dynamic)
        # In C++ an input with its channels last takes a second loop nest.
        assert run.kernels == [2 if (any_target.name, layout) == ("cpp", "nlc") else 1]


@pytest.mark.slow
def test_an_argmax_after_a_transposed_input_counts_in_logical_order(target):
    def fn(x, weight, bias):
        y = conv(x, weight, bias, padding=1)
        return y.argmax(), (y * x).argmin(), (x + y.mean(-1, keepdim=True)).argmax()

    x, *rest = conv_operands((2, 16, 50), (16, 1, 3))
    target.check(fn, LAYOUTS["nlc"](x), *rest)


def test_a_long_filter_transposes_its_result_in_the_same_kernel(triton):
    x, *rest = conv_operands((2, 5, 70), (5, 1, 9))
    run = triton.check(lambda x, *rest: conv(x, *rest, padding=4).relu(), channels_last(x), *rest)
    assert run.kernels == [1]


@pytest.mark.slow
def test_slices_and_pads_are_absorbed_in_training_or_left_whole(target):
    def fn(x, weight, bias):
        inner = conv(F.pad(x, (2, 5)), weight, bias, stride=2)[..., 3:-2].sin()
        return inner, conv(F.pad(x, (1, 1), value=1.0), weight)[..., :7], conv(x, weight, padding=9)[..., ::2] + 1

    target.check(fn, *conv_operands((2, 3, 30), (3, 1, 3)), grad=True)


@pytest.mark.parametrize("taps", [3, 31])
@pytest.mark.sampled(cpp="3$", sycl="31")
def test_a_nan_or_an_infinity_reaches_only_what_it_does_in_eager(any_target, taps):
    x, weight = conv_operands((2, 2, 125), (2, 1, taps))[:2]
    x[0, 0, 40], x[1, 1, 0], x[1, 0, -1] = NAN, INF, -INF
    run = any_target.check(lambda x, weight: conv(x, weight), x, weight, grad=True)
    assert run.outputs[0].isnan().sum() == taps


# Each case gives the length, the taps, the stride, the padding and the type.
ODD_ROWS = {
    "same length": (67, 3, 1, 1, torch.bfloat16),
    "longer result": (77, 4, 1, 2, torch.float16),
    "long filter": (130, 31, 1, 15, torch.float16),
    "strided": (141, 5, 2, 2, torch.float16),
    "float32": (65, 9, 1, 4, torch.float32),
}


@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_of_odd_length_are_shifted_and_keep_their_nans_apart(triton, name):
    length, taps, stride, padding, dtype = ODD_ROWS[name]
    x, weight, bias = conv_operands((3, 8, length), (8, 1, taps), dtype)
    x[:, 1::3, 0], x[:, 1::3, -1] = NAN, INF  # The vectors of the neighbouring rows hold these too.

    def fn(x, weight, bias, scale):
        return conv(x * scale, weight, bias, stride=stride, padding=padding).relu()

    with collecting_decisions() as decisions:
        run = triton.check(fn, x, weight, bias, torch.full((3, 1, 1), 2, dtype=dtype))
    assert ["is_shifted=True" in each.reason for each in decisions] == [True]
    assert run.kernels == [1]


def test_shifted_rows_of_any_length_share_one_kernel_with_vector_loads_and_stores(triton, assert_builds):
    def fn(x, weight, bias):
        return conv(x, weight, bias, padding=3)[..., : x.shape[2]].relu()

    x, *rest = conv_operands((2, 8, 70), (8, 1, 4), torch.float16)
    (build,) = assert_builds(triton.check(fn, x, *rest, dynamic=True).code)
    assert "ld.global.v4.b32" in build.ptx and "st.global.v4.b32" in build.ptx
    compiled = triton.compile(fn, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (2, 7, 8, 9, 131):
            args = conv_operands((3, 8, length), (8, 1, 4), torch.float16)
            triton.compare([compiled(*triton.place(*args))], fn, args)


@pytest.mark.parametrize(
    ("channels", "made"),
    [(8, lambda x: x * x[0, 0]), (8, lambda x: x * torch.arange(67, device=x.device).gt(9)), (7, torch.neg)],
    ids=["a read along the row alone", "the position", "a buffer that ends within a vector"],
)
def test_rows_are_not_shifted_if_the_input_is_undefined_past_their_ends(triton, channels, made):
    x, weight, bias = conv_operands((1, channels, 67), (channels, 1, 3), torch.float16)
    with collecting_decisions() as decisions:
        triton.check(lambda x, *rest: conv(made(x), *rest, padding=1), x, weight, bias)
    assert ["is_shifted=False" in each.reason for each in decisions] == [True]


@pytest.mark.parametrize(("taps", "options"), [(4, {"padding": 3}), (31, {"stride": 2, "dilation": 2, "padding": 9})])
def test_a_result_that_keeps_its_channels_last_gets_the_depthwise_kernel(triton, taps, options):
    def fn(x, weight, bias):
        return (conv(x.mT, weight, bias, **options)[..., 2:].mT * 2).contiguous()

    x, *rest = conv_operands((2, 12, 75), (12, 1, taps))
    x[0, 3, 40] = NAN
    assert triton.check(fn, x.mT.contiguous(), *rest, grad=True).tile_kernels[0] == "depthwise"


PLANS = [
    ConvPlan(8, run=8, chunk=8),
    ConvPlan(16, run=16, chunk=4, parts=3),
    ConvPlan(4, run=4, channels=4, parts=2),
    ConvPlan(32, channels=2),
    ConvPlan(8, run=4, chunk=4),
]


@pytest.mark.slow
@pytest.mark.parametrize(("plan", "length"), list(zip(PLANS, [48, 53, 53, 48, 50])))
def test_any_plan_is_right_for_any_filter(triton, monkeypatch, plan, length):
    monkeypatch.setattr(conv_launch, "plan_conv", lambda shape: plan)
    monkeypatch.setattr(conv_launch, "plan_weight_gradient", lambda shape: plan)

    def fn(grouped, looped):
        return conv(*grouped, stride=2, padding=3, dilation=2), conv(*looped, padding=17)

    operands = conv_operands((2, 4, length), (6, 2, 2)), conv_operands((1, 1, length), (1, 1, 35))
    triton.check(fn, *operands, grad=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_dense_half_precision_filter_is_a_matrix_product_with_its_activation(triton, monkeypatch, layout, dynamic):
    monkeypatch.setattr(conv_launch, "plan_gemm", lambda shape: GemmPlan(16, 16, 16, 4, 2))
    x, *rest = conv_operands((2, 11, 45), (40, 11, 3), torch.float16)
    x[0, 3, 20] = NAN
    run = triton.check(
        lambda *args: conv(*args, stride=2, padding=1).relu(), LAYOUTS[layout](x), *rest, dynamic=dynamic
    )
    assert (run.tile_kernels, run.kernels) == (["conv1d as a matrix product"], [1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_a_long_grouped_filter_is_a_matrix_product(triton, dtype):
    x, *rest = conv_operands((1, 66, 9), (32, 33, 128), dtype)
    run = triton.check(lambda *args: conv(*args, padding=64), channels_last(x), *rest)
    assert run.tile_kernels == ["conv1d as a matrix product"]


def dense_stack(x, first, bias, second):
    return conv(conv(x, first, bias, stride=2, padding=1).relu(), second)


def dense_stack_operands():
    """Small integers, on which the library's sums are exact and half precision holds the first layer's results."""
    sizes = (2, 96, 33), (96, 96, 3), (96,), (16, 96, 3)
    return [torch.randint(-1, 2, size).half() for size in sizes]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_stack_of_dense_filters_keeps_its_channels_last(triton, layout, dynamic):
    x, *rest = dense_stack_operands()
    run = triton.check(lambda x, *rest: dense_stack(x, *map(static, rest)), LAYOUTS[layout](x), *rest, dynamic=dynamic)
    assert re.findall(r"extern_kernels\.convolution\(.* stride=(\(.*?\))", run.code) == ["(1, 2)", "(1, 1)"]
    # Each weight takes a kernel, and so do the activation, the result and an input whose channels come first.
    assert run.kernels == [5 if layout == "dense" else 4]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_filter_of_one_tap_keeps_the_layout_of_its_input(triton, layout):
    x, weight = (torch.randint(-1, 2, size).half() for size in [(2, 136, 9), (16, 136, 1)])
    run = triton.check(lambda x, weight: conv(x.relu(), weight), LAYOUTS[layout](x), weight)
    strides = re.findall(r"extern_kernels\.convolution\(.* stride=(\(.*?\))", run.code)
    assert strides == ["(1,)" if layout == "dense" else "(1, 1)"]


@pytest.mark.parametrize(("inputs", "taps", "is_ours"), [(32, 4, True), (64, 3, False), (16, 16, True), (50, 5, True)])
def test_the_library_gets_medium_filters_whose_channels_suit_it(inputs, taps, is_ours):
    code = generated_code(conv, torch.empty(4, inputs, 99).half(), torch.empty(32, inputs, taps).half())
    assert ("conv1d as a matrix product" in code, "extern_kernels.convolution" in code) == (is_ours, not is_ours)


@pytest.mark.parametrize(("inputs", "outputs", "is_ours"), [(12, 64, True), (16, 16, True), (16, 32, False)])
def test_the_library_gets_wide_float32_filters_of_many_terms(inputs, outputs, is_ours):
    code = generated_code(conv, torch.empty(4, inputs, 99), torch.empty(outputs, inputs, 4))
    assert ("extern_kernels.convolution" in code) != is_ours


def static(x):
    torch._dynamo.mark_static(x)
    return x


def test_dense_filters_that_are_trained_keep_eagers_layout(triton, caplog):
    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = triton.run(dense_stack, *dense_stack_operands(), grad=True)
    assert re.findall(r"extern_kernels\.convolution\(.* stride=(\(.*?\))", run.code) == ["(2,)", "(1,)"]
    assert sum("training saves its input and its result in eager's layout" in line for line in caplog.messages) == 2


def test_a_norm_over_the_length_does_not_transpose_for_the_library():
    def fn(x, weight):
        return conv(F.group_norm(x, 96).relu(), weight)

    code = generated_code(fn, torch.empty(64, 96, 4000).half(), torch.empty(96, 96, 3).half())
    reductions = [kernel for kernel in code.split("\ndef ") if "welford" in kernel]
    assert reductions and not any("triton_helpers.maximum" in kernel or "tl.maximum" in kernel for kernel in reductions)


def test_what_stays_with_stock_says_why(triton, caplog):
    def fn(x, weight, bias):
        return (
            conv(x, weight, bias),
            F.conv_transpose1d(x, weight[:, :2].repeat(5, 1, 1)),
            F.conv2d(x, weight[:1, :2, None]),
        )

    with caplog.at_level(logging.INFO, "inductor_ext"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        run = triton.check(fn, *conv_operands((2, 40, 9), (8, 40, 3)))
    assert run.tile_kernels == []
    assert [line.split("-> stock: ")[1][:33] for line in dict.fromkeys(caplog.messages) if "-> stock" in line] == [
        "it is dense, and in torch.float32",
        "it is transposed",
    ]


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 vectors")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_on_a_cpu_the_library_gets_many_short_strided_rows(cpp, monkeypatch, caplog, dynamic):
    def fn(x, weight, bias):
        geometries = [
            (x, 2, 1),
            (x, 1, 1),
            (x, 2, 5),
            (x[:1], 2, 1),
            (LAYOUTS["nlc"](x), 2, 1),
            (x.repeat(1, 1, 8), 2, 1),
        ]
        return [conv(each, weight, bias, stride=stride, padding=padding) for each, stride, padding in geometries]

    x, *rest = conv_operands((2, 32, 5), (32, 1, 3))
    monkeypatch.setattr(cases, "_ONEDNN_ELEMENTS", x.numel())
    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = cpp.check(fn, x, *rest, grad=not dynamic, dynamic=dynamic)
    assert run.code.count("extern_kernels.convolution(") == 1
    assert "-> stock: on a CPU, the library is faster" in caplog.text


def test_the_weight_gradient_of_a_short_filter_is_summed_in_vectors(cpp):
    run = cpp.check(lambda *args: conv(*args, padding=1), *conv_operands((2, 4, 70), (4, 1, 3)), grad=True)
    assert run.graphs[1].count("vec_reduce_all") == 4  # These are the three taps and the bias.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_cpp_the_taps_of_a_strided_filter_are_whole_vectors(cpp, layout):
    x, *rest = conv_operands((2, 32, 128), (32, 1, 5))
    run = cpp.check(lambda *args: conv(*args, stride=2, padding=2), LAYOUTS[layout](x), *rest)
    last_loop_nest = re.split(r"^ +for\(int64_t x0", run.code, flags=re.MULTILINE)[-1]
    assert "loadu" in last_loop_nest
    assert "tmpbuf" not in last_loop_nest  # The C++ generator writes this where it gathers.


def test_disabling_gives_stocks_code(cpp):
    args = conv_operands((2, 3, 9), (3, 1, 2))
    stock = cpp.run(conv, *args, grad=True, backend="inductor")
    disabled = cpp.run(conv, *args, grad=True, options={"ext.disable": "conv1d"})
    assert [graph.split("\n", 1)[1] for graph in disabled.graphs] == [graph.split("\n", 1)[1] for graph in stock.graphs]


@pytest.mark.parametrize(
    "operands",
    [
        (torch.ones(2, 3, 8), torch.ones(3, 1, 3), torch.ones(3).double()),
        (torch.ones(1, 2, 4), torch.ones(3, 2, 5)),
    ],
    ids=["bias type", "long filter"],
)
def test_what_eager_rejects_gets_its_message(target, operands):
    with pytest.raises(RuntimeError) as eager:
        conv(*target.place(*operands))
    with pytest.raises(RuntimeError) as ours:
        target.run(lambda *args: conv(*args).tanh(), *operands)
    assert str(eager.value) in str(ours.value)


def test_a_weight_of_another_type_is_rejected(target):
    # Newer versions of Dynamo see the error first.
    with pytest.raises(RuntimeError, match=r"scalar type|should be the same"):
        target.run(conv, torch.ones(2, 3, 8).half(), torch.ones(3, 1, 3))


@pytest.mark.slow
def test_training_repeats_bit_for_bit_over_many_lengths_with_few_graphs(any_target):
    def fn(x, weight, bias):
        return F.silu(conv(x, weight, bias, padding=2)[..., :-2])

    counters.clear()
    compiled, (_, weight, bias) = any_target.compile(fn), conv_operands((2, 4, 1), (4, 1, 3))
    with deterministic_mode():
        for length in (16, 9, 24, 2, 130, 33):
            args = channels_last(torch.randn(2, 4, length)), weight, bias
            first, second = (evaluate(compiled, any_target.place(*args), grad=True) for _ in range(2))
            torch.testing.assert_close(first, second, rtol=0, atol=0)
            any_target.compare(first, fn, args, grad=True)
    assert counters["stats"]["unique_graphs"] == 2
