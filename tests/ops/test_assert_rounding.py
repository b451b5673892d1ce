"""An assert on computed values fails exactly when it fails in eager.

PYTEST_DONT_REWRITE, or Dynamo would not know the assert statements.
"""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import sm90
from tests.support.failures import failure, target_in_each_mode  # noqa: F401 (it is a fixture)
from tests.support.harness import INF, NAN, safe_softmax, sm90_builds

WIDENINGS = [
    lambda y: y.float(),
    lambda y: y.double()[1:],
    lambda y: y * torch.ones_like(y, dtype=torch.float32),
    lambda y: y.sum(dtype=torch.float32),
    lambda y: torch.cat([y, y.new_ones(3, dtype=torch.float32)]),
    lambda y: torch.zeros_like(y, dtype=torch.float32).copy_(y),
    lambda y: y.float()[None] @ y.new_ones(8, 2, dtype=torch.float32),
    lambda y: y * 0.001,
]
OVERFLOWS = [
    lambda x: (x.float() * 300).half(),
    lambda x: (x * 100).sum().expand(8),
    lambda x: F.gelu(x * 200) * 2,
    lambda x: F.conv1d(x.view(1, 1, 8), x[:1].view(1, 1, 1)).view(8),
]


@pytest.mark.parametrize(
    "steps",
    [
        [lambda x, widen=widen: widen(x * x) for widen in WIDENINGS],
        [lambda x, overflow=overflow: overflow(x).float() for overflow in OVERFLOWS],
    ],
    ids=["each widening", "each overflow"],
)
def test_an_overflow_that_eager_sees_is_seen(target, steps):
    def fn(*inputs):
        for number, (step, x) in enumerate(zip(steps, inputs)):
            torch._assert_async(step(x).isfinite().all(), f"step {number} ")
        return inputs[0] + 1

    compiled = target.compile(fn)
    inputs = target.place(*(torch.ones(8).half() for _ in steps))
    compiled(*inputs)
    for number, x in enumerate(inputs):
        x.fill_(300)
        assert not steps[number](x).isfinite().all()
        assert failure(compiled, *inputs).startswith(f"step {number} ")
        x.fill_(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_true_assert_holds(target, dtype):
    def fn(x, w, limit):
        y = x * w
        assert (y <= y.float().amax(-1, keepdim=True)).all(), "above its maximum"
        assert (y - y.amax(-1, keepdim=True) <= 0).all(), "above its maximum by a fused product"
        assert (y.double() == y).all(), "changed by widening"
        assert (y.clamp(max=0.3) <= 0.3).all(), "above a number"
        assert (torch.minimum(y, limit) <= limit).all(), "above a tensor of another type"
        z = x.cos()
        assert (z[:, 1] <= z.amax(0)[1]).all(), "computed twice"
        p = safe_softmax(y, -1)
        assert (p <= p.float().amax(0)).all(), "from a tile kernel"
        return x + 1

    args = target.place(torch.randn(16, 64).to(dtype), torch.randn(16, 64).to(dtype), torch.tensor(0.3))
    torch.testing.assert_close(target.compile(fn)(*args), fn(*args))


def test_a_sum_of_a_product_that_a_condition_reads_twice_is_computed_once(triton):
    """A GPU rounds the sum differently in the kernel of the maximum and in the loop of the layer norm."""

    def fn(x, shift):
        y = F.group_norm(x, 1, eps=0.1) + shift
        assert (y - y.amax(0, keepdim=True) <= 0).all()
        return F.layer_norm(y.relu(), y.shape[-1:], eps=0.2)

    run = triton.check(fn, torch.randn(4, 16, 202), torch.randn(16, 202), options={"ext.asserts": "raise"})
    assert run.code.count("libdevice.rsqrt(") == 2  # There is one for each norm.


def test_a_plain_sum_that_a_condition_reads_twice_gets_no_buffer(triton):
    def fn(x, shift):
        y = x + shift
        assert (y <= y.amax(0, keepdim=True)).all()
        return x[0] + 1

    run = triton.check(fn, torch.randn(4, 40), torch.randn(40))
    assert set(re.findall(r"empty_strided_\w+\(\((.*?)\)", run.code)) <= {"1, ", "40, ", "1, 40"}


def test_a_scalar_that_a_condition_reads_twice_gets_no_buffer(cpp):
    def fn(x):
        gain = torch.full((), 1.5)
        assert (x * gain <= x.abs() * gain).all()
        return x + 1

    assert "empty_strided_cpu((), ()" not in cpp.check(fn, torch.randn(40)).code


def test_a_gpu_merges_no_half_precision_product_into_a_sum(triton, tmp_path):
    def fn(x, w, half):
        y = x * w
        assert (y - y.amax(-1, keepdim=True) <= 0).all()
        assert (half * half - half.flip(0)).isfinite().all()
        return x + 1

    x = torch.randn(16, 64)
    run = triton.run(fn, x.bfloat16(), x.flip(0).bfloat16(), x.half(), options={"ext.asserts": "raise"})
    ptx = "".join(build.ptx for build in sm90_builds(sm90.kernels(run.code), tmp_path))
    assert "bf16" in ptx
    assert not re.search(r"(fma|mul)(\.rn)?\.b?f16", ptx)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cpp_rounds_as_a_cast_does_and_in_vectors(cpp, dtype):
    """The values are each one of the type, each midpoint of two, and the float32 values on either side of those."""

    def fn(x, expected):
        y = x.to(dtype).float()
        assert ((y == expected) | (x != x)).all(), "another value"
        return y

    every = torch.arange(-(2**15), 2**15).short().view(dtype).double()
    every = every[every.isfinite()].sort().values
    beyond = every[-1] + (every[-1] - every[-2]) / 2
    middles = torch.cat([(every[1:] + every[:-1]) / 2, torch.stack([beyond, -beyond])]).float()
    sides = [middles.nextafter(torch.tensor(side)) for side in (INF, -INF)]
    x = torch.cat([every.float(), middles, *sides, torch.tensor([INF, -INF, NAN, 3.4e38])])
    run = cpp.run(fn, x, x.to(dtype).float())
    torch.testing.assert_close(run.outputs[0], x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(run.outputs[0].signbit()[:-2], x.signbit()[:-2])
    assert "Vectorized" in run.code or not torch._inductor.cpu_vec_isa.pick_vec_isa()
