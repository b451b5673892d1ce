"""What both dialects of our own generator have to get right."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.codegen.test_sycl_kernels import INTEGERS, map_as_for_an_xpu
from tests.support.harness import channels_last


@pytest.fixture(params=["sycl", "vulkan"])
def dialect(request, monkeypatch):
    name, _, mapping = request.param.partition(" ")
    if mapping:
        map_as_for_an_xpu(monkeypatch)
    return request.getfixturevalue(name)


def check_all_in(dialect, fn, *args, **kwargs):
    run = dialect.check(fn, *args, **kwargs)
    assert run.generators == {dialect.name}
    return run


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_math_wraps_and_rounds_as_in_eager(dialect, dtype):
    def fn(a, b):
        safe = torch.where((b == 0) | (b + 1 == 0), 3, b)
        divisions = [a // safe, a % safe, a.fmod(safe), a.div(safe, rounding_mode="trunc")]
        bits = [a & b, a | b, a ^ b, ~a, a << (b & 7), a >> (b & 7), (a > b) ^ ~(a == 1), (a > 0) + (b > 0)]
        return a + b > a, a * b, a - b, -a, a.abs(), a.sign(), a.maximum(b), a.clamp(1, 9), divisions, bits

    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, -1, 2, 7, -9, 100, limits.max, limits.min]).to(dtype)
    check_all_in(dialect, fn, *torch.cartesian_prod(values, values).T.contiguous())


def test_long_float_reductions_keep_their_precision(dialect):
    check_all_in(dialect, lambda x: (x.mean(), x.var(), x.view(-1, 16).mean(0)), torch.rand(8_000_000) + 3)


def test_an_argmax_over_several_dimensions_counts_in_logical_order(dialect):
    def fn(x):
        return x.argmax(), x.mT.argmin(), (x + 1).argmax(keepdim=True), (x > 2).int().argmax(), x.sum().argmin()

    check_all_in(dialect, fn, channels_last(torch.randn(2, 5, 6, 7)))


@pytest.mark.parametrize("dialect", ["sycl", "sycl as for an xpu", "vulkan"], indirect=True)
def test_masks_indexing_and_writes_to_inputs(dialect):
    def fn(x, i, total):
        total += x.sum(1)
        x.div_(total[:, None])
        padded = torch.cat([F.pad(x, (2, 1), value=-1.5), x.flip(1).tril()], 1)
        resized = F.interpolate(x[None, None], scale_factor=1.7, mode="bilinear")
        return padded, resized, x[i].sum(1), x.gather(1, i.abs()[None]), x.index_add(0, i.abs(), x[:4]), total + 0

    run = dialect.check(fn, torch.rand(6, 40), torch.tensor([5, -1, 0, 5]), torch.ones(6))
    assert run.generators == ({"sycl"} if dialect.name == "sycl" else {"vulkan", "cpp"})  # No shader adds atomically.


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, i: x[i].sum(1), "index out of bounds for a dimension of size 3"),
        (lambda x, i: x.index_put_((i[:1],), x[0] + 1), "index out of bounds for a dimension of size 3"),
        (lambda x, i: i // (i - 1), "ZeroDivisionError"),
    ],
    ids=["read", "write", "division"],
)
def test_a_fault_that_the_index_family_leaves_raises_and_touches_nothing(dialect, fn, message):
    compiled, x = dialect.compile(fn, options={"ext.disable": "index"}), torch.ones(3, 40)
    with pytest.raises(RuntimeError, match=message):
        compiled(x, torch.tensor([1 << 40, 1]))
    assert (x == 1).all()
    valid = torch.tensor([-3, 2])
    torch.testing.assert_close(compiled(x.clone(), valid), fn(x, valid))


def test_what_a_dialect_lacks_goes_to_the_stock_generator_with_its_reason(dialect, caplog):
    def fn(x):
        return torch.erfinv(x.softmax(1)).sum(0).outer(x[0]).cos()

    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = dialect.check(fn, torch.randn(30, 40))
    assert run.generators == {dialect.name, "cpp"}
    assert "erfinv_sum (cpu) -> stock: it uses the op erfinv" in caplog.text
