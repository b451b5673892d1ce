"""``ext.check``, which finds the first op whose result holds a NaN."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.failures import failure, place_of
from tests.support.harness import INF, NAN, avg_pool, safe_softmax

CHECK, FINITE = {"ext.check": "nan"}, {"ext.check": "finite"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(37))

    def forward(self, x):
        root = (x * self.scale).sqrt()
        return torch.where(root > 0, root.log(), 0) + 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x).sum(1)


def test_the_first_op_is_named_with_its_module_and_line_though_its_nan_never_leaves_the_kernel(any_target):
    model = Model().to(any_target.device).requires_grad_(False)
    compiled, (x,) = any_target.compile(model, options=CHECK), any_target.place(torch.ones(5, 37))
    line = place_of(Block.forward, "sqrt")
    for value, block in ((-1, 0), (1e-4, 1)):
        x[4, 36] = value
        assert model(x).isfinite().all()
        assert failure(compiled, x) == f"sqrt: the result is the first to hold a NaN (in blocks.{block}, {line})"
    x[4, 36] = 2
    torch.testing.assert_close(compiled(x), model(x))

    line = place_of(Block.forward, "scale")
    model.blocks[1].scale[3] = NAN
    assert (
        failure(compiled, x) == f"the input blocks.1.scale, which mul reads, already holds a NaN (in blocks.1, {line})"
    )
    x[0, 0] = NAN
    assert failure(compiled, x).startswith("the input x, ")


def test_a_backward_names_the_line_of_the_forward_op_and_each_pass_waits_once(any_target):
    def fn(x, w):
        y = checkpoint(lambda x: (x @ w).relu(), x, use_reentrant=False)
        return y.sqrt() * y

    x, w = torch.rand(6, 8) + 1, torch.eye(8)
    assert [graph.count(".tolist()") for graph in any_target.check(fn, x, w, grad=True, options=CHECK).graphs] == [1, 1]
    compiled, (x, w) = any_target.compile(fn, options=CHECK), any_target.place(x, w)
    x.requires_grad_(), w.requires_grad_()
    where = f"({place_of(fn, 'sqrt')})"
    message = failure(compiled(x, w).backward, torch.full_like(x, NAN))
    assert message == f"the gradient that enters the backward at mul already holds a NaN {where}"
    x.data[2, 3] = 0
    message = failure(compiled(x, w).sum().backward)
    assert message == f"the backward of sqrt: the result is the first to hold a NaN {where}"
    assert x.grad is None


def test_a_mask_of_minus_infinity_fails_only_when_infinities_count(target):
    def fn(x, mask):
        scores = x.masked_fill(mask, -INF)
        return scores.softmax(-1)

    x, mask = torch.randn(4, 9), torch.arange(9) > torch.arange(4)[:, None]
    target.check(fn, x, mask, options=CHECK)
    message = failure(target.compile(fn, options=FINITE), *target.place(x, mask))
    assert message == (
        f"masked_fill: the result is the first to hold -inf, which is not finite in float32 ({place_of(fn, 'fill')})"
    )
    mask[2] = True
    assert failure(target.compile(fn, options=CHECK), *target.place(x, mask)).startswith("softmax: ")


def test_an_overflow_that_only_eager_would_have_is_not_finite(any_target):
    compiled = any_target.compile(lambda x: (x * 2) / 4, options=FINITE)
    compiled(*any_target.place(torch.full((37,), 32752.0).half()))
    message = failure(compiled, *any_target.place(torch.full((37,), -32768.0).half()))
    assert message.startswith("mul: the result is the first to hold -65536, which is not finite in float16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x: safe_softmax(x.masked_fill(x < 9, -INF), -1), CHECK),
        (lambda x: F.binary_cross_entropy(x, x.detach()), FINITE),
        (lambda x: x.norm(dim=-1) + x.pow(x.detach()).sum(), FINITE),
        (lambda x: F.max_pool2d(x, 3, 2, 1), FINITE),
        (lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0] > -1), FINITE),
    ],
    ids=["dead row", "log of zero", "norm of zero", "padded pool", "attention"],
)
def test_what_an_op_computes_and_hides_is_no_failure(target, fn, options):
    target.check(fn, torch.zeros(2, 3, 8, 8), grad=True, options=options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: avg_pool(x, (3, 3)).nan_to_num(), "adaptive_avg_pool2d"),
        (lambda x: ((x @ x.mT).softmax(-1) @ x).nan_to_num(), "matmul"),
        (lambda x: x.sum((2, 3))[0], "sum"),
        (lambda x: x.exp().cos(), "cos"),
        (lambda x: x.tanh().masked_fill(x == INF, NAN), "masked_fill"),
        (lambda x: x * 1e-50, "mul"),
        (lambda x: torch.cond(x.isinf().any(), lambda x: x - x.flip(0).abs(), torch.sin, (x.abs(),)), "sub"),
        (lambda x: torch.cond((x := x.sin()).isnan().any(), lambda x: x * x, torch.cos, (x,)), "sin"),
        (lambda x: torch.multinomial(x.flatten(1).softmax(1), 1), "softmax"),
        (lambda x: torch.fft.fft(x).abs(), "fft_fft"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_each_kind_of_op_can_be_the_first(target, fn, name):
    compiled, (x,) = target.compile(fn, options=CHECK), target.place(torch.rand(2, 3, 8, 8))
    compiled(x)
    x[:, 2, 0, 0], x[:, 2, 0, 1] = INF, -INF
    assert failure(compiled, x).startswith(f"{name}: ")


def test_a_step_that_makes_a_nan_leaves_the_parameters_as_they_were(target):
    def step(weights, moments):
        torch._foreach_mul_(weights, 0.5)
        torch._foreach_addcdiv_(weights, moments, torch._foreach_sqrt(moments))

    weights, moments = target.place([torch.ones(9), torch.ones(4)], [torch.ones(9), torch.zeros(4)])
    assert failure(target.compile(step, options=CHECK), weights, moments).startswith("_foreach_addcdiv")
    assert all((each == 1).all() for each in weights)


def test_an_input_that_is_only_overwritten_may_hold_anything(cpp):
    result = torch.full((4,), NAN)
    cpp.compile(lambda result, x: result.copy_(x.log()), options=CHECK)(result, torch.ones(4))
    assert not result.any()


def test_the_variable_works_with_every_family_disabled(cpp, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_CHECK", "NaN")
    assert failure(cpp.compile(lambda x: x.log(), options={"ext.disable": "all"}), -torch.ones(3)).startswith("log: ")


def test_the_checks_do_not_change_what_training_saves(cpp):
    def fn(x, w):
        y = F.layer_norm(x, [8]) @ w
        return (0.5 * y * (1 + (y + 0.04 * y**3).tanh())) @ w

    def saved(options):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            cpp.compile(fn, options=options)(torch.rand(6, 8, requires_grad=True), torch.rand(8, 8, requires_grad=True))
        return sorted(shapes)

    assert saved(CHECK) == saved({})


def test_the_checks_of_many_parameters_share_a_kernel(triton):
    model = nn.Sequential(*(nn.Linear(8 + number, 9 + number) for number in range(4)))
    model.to(triton.device).requires_grad_(False)
    (x,) = triton.place(torch.ones(3, 8))
    run = triton.run(model, x, options=CHECK)
    assert run.kernels == [5]  # One clears the flags, and three check the results that only the next product reads.
    model[2].bias[10] = NAN
    assert failure(triton.compile(model, options=CHECK), x).startswith("the input 2.bias, ")


def test_a_checked_value_is_not_written_to_memory(triton):
    def fn(*parts):
        return (sum(parts[1:], parts[0]) * parts[0]).half()

    args = [torch.ones(9, 33) for _ in range(7)]
    assert triton.check(fn, *args, options=CHECK).code.count("tl.store(out_ptr") == 2  # The other clears the flags.
