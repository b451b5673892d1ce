"""The softmaxes and their gradients, against eager."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import get_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext._core.decisions import Choice, collecting_decisions
from tests.support.harness import FLOATS, INF, NAN, channels_last, evaluate, safe_softmax


def special_rows(length, dtype=torch.float32):
    rows = torch.randn(8, length, dtype=dtype)
    rows[0] = rows[1] = rows[2] = -INF
    rows[1, -1] = 1.0
    rows[2, length // 2] = rows[3, -1] = NAN
    rows[4, length // 3] = INF
    rows[5] = torch.finfo(dtype).min
    rows[6, ::2] = -INF
    return rows


@pytest.mark.parametrize("length", [1, 2, 37, 128, 197, 1500, 4099, 20000, 33000])
@pytest.mark.sampled(cpp="-(1|37|4099)$")
def test_any_row_length(target, length):
    run = target.check(lambda x: safe_softmax(x, -1), special_rows(length))
    assert run.outputs[0][0].count_nonzero() == 0
    assert run.fallbacks == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes(target, dtype):
    target.check(lambda x: safe_softmax(x, -1), special_rows(70, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.clone, channels_last, lambda x: x.mT], ids=["dense", "nhwc", "transposed"])
@pytest.mark.sampled(cpp="nhwc")
def test_any_dim(target, layout):
    x = torch.randn(3, 21, 5, 16).masked_fill(torch.rand(3, 21, 5, 16) < 0.6, -INF)
    target.check(lambda x: [safe_softmax(x, dim) for dim in (0, 1, -2, 3)], layout(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float64),
        (torch.float32, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
def test_dtype_casts_after_the_test_for_dead_rows(target, given, dtype):
    x = 30 * special_rows(40, given)
    x[5] = x[7, :20] = torch.finfo(given).min
    got = target.run(lambda x: safe_softmax(x, 1, dtype), x).outputs[0]
    torch.testing.assert_close(got.cpu(), safe_softmax(x, 1, dtype), equal_nan=True)


def test_integers_need_a_dtype(target):
    x = torch.arange(6).view(2, 3)
    target.check(lambda x: (safe_softmax(x, 1, torch.float32), safe_softmax(x > 1, 1, torch.float64)), x)
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        target.run(lambda x: safe_softmax(x, 1), x)


def test_zero_dim_and_empty(target):
    xs = [torch.tensor(2.0), torch.tensor(-INF), torch.tensor(INF), torch.randn(3, 0), torch.randn(0, 3)]
    target.check(lambda *xs: [safe_softmax(x, -1) for x in xs], *xs)


def test_scale_mask_and_casts_make_one_kernel_that_reads_the_row_once(triton):
    def fn(scores, visible):
        return safe_softmax((scores.float() * 0.125).masked_fill(~visible, -INF), -1).to(scores.dtype)

    visible = torch.rand(2, 1, 5, 2048) > 0.3
    visible[:, :, 1] = False
    run = triton.check(fn, torch.randn(2, 3, 5, 2048).bfloat16(), visible)
    assert (run.kernels, run.tile_kernels) == ([1], ["safe_softmax"])
    assert " in range(" not in run.code


SCORES = {  # Each case also gives the number of buffers that it takes.
    "dead": (lambda s: safe_softmax(s.view(2, 20, 40) * 2, -1), 1),
    "dead, with a consumer": (lambda s: safe_softmax(s, 0).sin(), 1),
    "needed later": (lambda s: safe_softmax(s, -1) @ s, 3),
    "needed by the consumer": (lambda s: safe_softmax(s, -1) + s.T, 2),
    "read out of step": (lambda s: safe_softmax(s + s.flip(0), -1), 2),
}


@pytest.mark.parametrize("name", SCORES)
def test_the_result_overwrites_scores_that_nothing_else_needs(triton, name):
    use, buffers = SCORES[name]
    run = triton.check(lambda q: use(q @ q.T), torch.randint(-4, 4, (40, 3)) / 4)
    assert ("in_out_ptr" in run.code) == (buffers == 1)
    assert run.code.count(" = empty_strided_", run.code.index("def call")) == buffers


@pytest.mark.parametrize("length", [37, 3000])
def test_backward_fuses_and_is_zero_for_dead_rows(target, length):
    run = target.check(lambda x: safe_softmax(x, -1), special_rows(length), grad=True)
    assert run.outputs[1][0].count_nonzero() == 0
    # In C++ each pass over these few long rows is a loop nest of its own.
    assert run.kernels == ([3, 2] if (target.name, length) == ("cpp", 3000) else [1, 1])


PLAIN = {"softmax": torch.softmax, "log_softmax": torch.log_softmax}


@pytest.mark.parametrize("length", [2, 37, 577, 4099, 33001])
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.sampled(cpp="37")
def test_plain_softmaxes_give_nan_for_dead_rows(target, name, length):
    run = target.check(lambda x: PLAIN[name](x, -1), special_rows(length), grad=True)
    assert run.outputs[0][0].isnan().all()
    kernels = [each for each in run.tile_kernels if not each.endswith("parts")]
    assert kernels == ([name, f"{name} gradient"] if target.name == "triton" else [])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last, lambda x: x.mT], ids=["dense", "nhwc", "transposed"])
@pytest.mark.parametrize("name", PLAIN)
def test_plain_softmaxes_along_any_dim(triton, name, layout, dynamic):
    xs = [layout(torch.randn(3, 21, 5, 16)) for _ in range(4)]
    run = triton.check(lambda *xs: [PLAIN[name](x, dim) for dim, x in enumerate(xs)], *xs, grad=True, dynamic=dynamic)
    assert len(run.tile_kernels) == 8


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", PLAIN)
def test_plain_dtypes(triton, name, dtype):
    triton.check(lambda x: PLAIN[name](x, -1), special_rows(700, dtype))


def test_a_widened_softmax_saves_its_input_and_computes_the_probabilities_again(triton):
    def fn(x):
        return (x * 0.5).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)

    run = triton.check(fn, torch.randn(6, 300).bfloat16(), grad=True)
    assert run.kernels == [1, 1]
    assert re.findall(r"empty_strided_\w+\(\(6, 300\), .*torch\.(\w+)", run.code) == ["bfloat16"] * 2


def test_a_backward_that_computes_the_scores_again_cancels_their_maximum(triton):
    def fn(x, scale):
        return (x.float() * scale.detach()).softmax(-1).to(x.dtype), scale * 2

    scores = torch.stack([torch.randperm(40) for _ in range(6)]).bfloat16() / 7
    probabilities, _, gradient, _ = triton.run(fn, scores, torch.tensor(1.7e12), grad=True).outputs
    assert (probabilities.amax(-1) == 1).all() and gradient.count_nonzero() == 0


def test_the_maximum_that_a_user_takes_beside_a_softmax_is_eagers(triton):
    triton.check(lambda x: (x.softmax(-1), x.amax(-1, keepdim=True).detach()), special_rows(40), grad=True)


def test_the_gradient_overwrites_a_gradient_that_nothing_else_needs(triton):
    run = triton.check(lambda x, v: x.softmax(-1) @ v, torch.randn(8, 40), torch.randint(-4, 4, (40, 3)) / 4, grad=True)
    assert "in_out_ptr" in run.graphs[1]


def test_long_rows_that_a_matrix_product_reads_are_padded_as_under_stock(triton):
    args = torch.randn(5, 1031), torch.ones(1031, 2)
    run = triton.check(lambda x, v: x.softmax(-1) @ v, *args, options={"disable_padding_cpu": False})
    assert "((5, 1031), (1056, 1)" in run.code


LEFT_TO_STOCK = {
    "reduction that reads it": lambda x: (x.softmax(-1) * x).sum(-1),
    "reduction that comes before it": lambda x: (x / x.square().sum(-1, keepdim=True)).softmax(-1),
    "never stored": lambda x: x.softmax(-1).gather(-1, x[:, :2].abs().long()),
    "other ops read too": lambda x: ((scores := x.sin()).softmax(-1), scores),
    "no rows": lambda x: x[:, :1].softmax(-1),
}


@pytest.mark.parametrize("reason", LEFT_TO_STOCK)
def test_stock_keeps_a_softmax_that_it_can_fuse_further(triton, reason):
    with collecting_decisions() as decisions:
        run = triton.check(LEFT_TO_STOCK[reason], torch.randn(6, 40))
    (decision,) = [each for each in decisions if each.family == "softmax"]
    assert (decision.choice, reason in decision.reason, run.tile_kernels) == (Choice.STOCK, True, [])


def test_a_reduction_of_the_result_stays_in_the_same_kernel(triton):
    run = triton.check(lambda x, v: (safe_softmax(x, -1) * v).sum(-1), special_rows(50), torch.randn(50))
    assert run.kernels == [1]


def split_rows_with_ties(dtype):
    """The odd length leaves each thread with the statistics of one part."""
    return lambda x: safe_softmax(x, -1), (torch.randn(12, 64567, dtype=dtype) * 2).round()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_scores_of_a_split_row_get_equal_probabilities(gpu, dtype):
    fn, scores = split_rows_with_ties(dtype)
    (probabilities,) = gpu.check(fn, scores).outputs
    assert [len(row.unique()) for row in probabilities] == [len(row.unique()) for row in scores]


def test_no_thread_adds_an_unrounded_product_to_the_sum_of_another(triton, assert_builds):
    fn, scores = split_rows_with_ties(torch.float32)
    code = get_code(triton.compile(fn), *triton.place(scores))[0]
    _, normalise = assert_builds(code)
    from_other_threads = set(re.findall(r"shfl\S+\s+(%\w+)", normalise.ptx))
    assert from_other_threads
    assert from_other_threads.isdisjoint(re.findall(r"fma\.rn\.f32.*, (%\w+);", normalise.ptx))


def test_math_attention_with_a_query_that_sees_nothing(target):
    def fn(q, k, v, visible):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    visible = torch.ones(35, 35, dtype=torch.bool).tril()
    visible[4] = False
    args = torch.randn(1, 4, 35, 8), torch.randn(1, 2, 35, 8), torch.randn(1, 2, 35, 8), visible
    run = target.check(fn, *args, grad=True, options={"ext.disable": "attention"})
    assert run.tile_kernels == (["safe_softmax", "softmax gradient"] if target.name == "triton" else [])


@pytest.mark.parametrize("softmax", [torch.softmax, safe_softmax], ids=["softmax", "safe_softmax"])
def test_attention_becomes_sdpa_whenever_it_does_in_stock(cpp, softmax):
    def attention(q, k, v):
        q, k, v = (each.permute(0, 2, 1, 3) for each in (q, k, v))
        if softmax is torch.softmax:
            return softmax((q @ k.transpose(-2, -1)) / 4.0, -1) @ v
        scale = torch.ops.aten.mul.Scalar
        return softmax(scale(q, 0.5) @ scale(k.transpose(-2, -1), 0.5), -1) @ v

    args = [torch.randn(2, 8, 4, 16) for _ in range(3)]
    fused = []
    for backend in ("inductor", "inductor_ext"):
        run = cpp.run(attention, *args, backend=backend)
        torch.testing.assert_close(run.outputs, evaluate(attention, args, grad=False))
        fused.append(sum("scaled_dot_product" in name for name in run.fallbacks))
    if not fused[0]:
        pytest.skip("this version of torch has no such pattern")
    assert fused == [1, 1]
