"""Who computes an attention: the vendor's SDPA, our kernels, or unfused kernels for a reason that users can read."""

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext._core.decisions import collecting_decisions
from tests.support.attention import bf16, checked, f32, is_later, math_sdpa, operands
from tests.support.harness import INF, NAN, safe_softmax


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def causal(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(is_later(scores), -INF).softmax(-1) @ v


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


def grouped(q, k, v):
    return plain(q, *(each[:, :1].expand(-1, 3, -1, -1) for each in (k, v)))


def sequence_first(q, k, v):
    q, k, v = (each.permute(2, 0, 1, 3).contiguous() for each in (q, k, v))
    return torch.einsum("bhqk,kbhd->qbhd", torch.einsum("qbhd,kbhd->bhqk", q, k).div(4).softmax(-1), v)


def heads_inside(q, k, v):
    return plain(*(each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v)))


PLAIN = [plain, causal, grouped, sequence_first, heads_inside, lambda *args: plain(*args).transpose(1, 2).flatten(2)]


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [(causal, False), *(pytest.param(fn, fn is not sequence_first, marks=pytest.mark.slow) for fn in PLAIN)],
)
def test_plain_attention_goes_to_the_vendor_on_a_cpu(cpp, fn, dynamic):
    run, (decision,) = checked(cpp, fn, *operands(keys=21), dynamic=dynamic)
    assert decision.choice == "ATen"
    assert [name.endswith("backward") for name in run.fallbacks if "scaled_dot_product" in name] == [False, True]


@pytest.mark.parametrize("fn", PLAIN)
@pytest.mark.parametrize("dynamic", [False, True])
def test_long_plain_attention_goes_to_the_vendor_on_a_gpu(gpu, fn, dynamic):
    run, (decision,) = checked(gpu, fn, *operands(queries=600, keys=600, width=64, dtype=bf16), dynamic=dynamic)
    assert decision.choice == "ATen"
    assert sum("scaled_dot_product" in name for name in run.fallbacks) == 2


def test_the_vendor_keeps_the_nan_of_a_dead_row_and_a_finite_fill(cpp):
    def fn(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    mask = torch.randn(21, 27)
    mask[1], mask[2], mask[3, 5] = -INF, torch.finfo(f32).min, NAN
    run, (decision,) = checked(cpp, fn, *operands(), mask, grad=False)
    assert decision.choice == "ATen"
    assert run.outputs[0].isnan().any(-1)[0, 0].nonzero().flatten().tolist() == [1, 3]


def test_the_vendor_keeps_the_zeros_of_a_dead_row_under_the_safe_softmax(cpp):
    def fn(q, k, v, visible):
        return safe_softmax((q @ k.mT).where(visible, -INF), -1) @ v

    run, (decision,) = checked(cpp, fn, *operands(), (torch.arange(21) != 1)[:, None].expand(21, 27), grad=False)
    assert decision.choice == "ATen"
    assert run.outputs[0][..., 1, :].count_nonzero() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "fn", "loses"),
    [
        ((4, 8, 1024, 256), bf16, capped, True),
        ((4, 8, 1024, 256), bf16, causal, False),
        ((4, 8, 1024, 128), bf16, capped, False),
        ((4, 8, 1024, 64), f32, capped, False),
        ((1, 2, 256, 256), f32, capped, False),
    ],
)
def test_training_with_wide_heads_is_fused_only_where_that_pays(shape, dtype, fn, loses):
    args = [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    with collecting_decisions() as decisions:
        inductor_ext.generated_code(fn, *args, backward=True)
    assert ("would be slower" in decisions[0].reason) == loses


def returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def renormalised(q, k, v):
    return (q @ k.mT).softmax(-1).cumsum(-1) @ v


# Each entry holds a function that must not be fused, and words of the reason.
NEAR_MISSES = {
    "returned": (returned, "its probabilities are returned"),
    "over the queries": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "does not sum along the axis of the softmax"),
    "over the heads": (lambda q, k, v: (q @ k.mT).softmax(1) @ v, "does not run along exactly the rows or the columns"),
    "cumulative": (renormalised, "its probabilities are read by cumsum"),
    "flipped": (lambda q, k, v: (q @ k.mT).flip(-1).softmax(-1) @ v, "its scores are read by flip"),
    "wide": (
        lambda *args: plain(*(each.repeat(1, 1, 1, 17) / 4 for each in args)).tanh(),
        "its heads have 272 features",
    ),
    "float64": (lambda q, k, v: (q.double() @ k.double().mT).tanh().softmax(-1) @ v.double(), "it has another type"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_right_and_has_a_reason(triton, name):
    fn, reason = NEAR_MISSES[name]
    args = operands(dtype=torch.float64 if name == "float64" else f32)
    run, (decision,) = checked(triton, fn, *args)
    assert (decision.choice, reason in decision.reason) == ("stock", True), decision.reason
    assert not any("attention" in each for each in run.tile_kernels)


def finite_fill(q, k, v):
    scores = q / 4 @ k.mT
    return scores.masked_fill(is_later(scores).expand_as(scores), -2.0).softmax(-1) @ v


# Stock's patterns take each of these for plain attention.
LOOK_ALIKES = {
    "axis": lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    "permutation": lambda q, k, v: (q @ k.permute(0, 2, 3, 1) * 0.3).softmax(-1) @ v,
    "sequence first": lambda *args: math_sdpa(*(each.permute(1, 2, 0, 3) for each in args)),
    "finite fill": finite_fill,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.parametrize("dtype", [f32, torch.float64], ids=str)
def test_stocks_patterns_do_not_take_a_look_alike(target, name, dtype):
    target.check(LOOK_ALIKES[name], *operands((5, 5), 5, 5, 8, dtype=dtype))


def test_explain_shows_each_attention_with_its_line_and_kernel(triton):
    def fn(q, k, v):
        return F.silu(plain(q, k, v)), returned(k, q, q)

    args = [each.requires_grad_() for each in triton.place(*operands())]
    report = inductor_ext.explain(fn, *args, backward=True, options=triton.options)
    unfused, fused, *gradients = (each for each in report.ops if each.family == "attention")
    assert (unfused.choice, unfused.reason) == ("stock", "its probabilities are returned")
    assert (fused.choice, fused.code) == ("Triton tile kernel", "return (q @ k.mT / 4).softmax(-1) @ v")
    assert len(gradients) == 2
    assert all("attention" in each.kernels[0] for each in (fused, *gradients))


def test_the_toggle_gives_the_unfused_kernels(triton):
    run = triton.check(math_sdpa, *operands(), options={"ext.disable": "attention", "pattern_matcher": False})
    assert (run.tile_kernels, run.code.count("extern_kernels.bmm(")) == (["safe_softmax"], 2)


def test_empty_attention(target):
    run, _ = checked(target, plain, *operands(keys=0), grad=False)
    assert run.outputs[0].count_nonzero() == 0
