"""A half-precision gradient finds the elements that its maximum or minimum came from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.harness import evaluate

PICKS = [
    lambda v: v.amax((1, 2), keepdim=True),
    lambda v: v.mT.relu().amin(1),
    lambda v: v.max(),
    lambda v: v.median(),
    lambda v: torch.linalg.vector_norm(v, float("inf"), 1),
    lambda v: v.float().masked_fill(v > 1, float("-inf")).amax(2),
    lambda v: torch.cat([v, v * 1.25], 1).amax(1),
]


def check_against_eager(target, fn, *args, **kwargs):
    """Rounding makes ties that float64 does not have, so the reference is eager in the same type."""
    run = target.run(fn, *args, grad=True, **kwargs)
    torch.testing.assert_close(run.outputs, evaluate(fn, target.place(*args), grad=True))
    return run


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float16, False), (torch.bfloat16, True)], ids=["f16", "bf16"])
def test_each_pick_of_a_product(target, dtype, dynamic):
    def fn(*inputs):
        return [pick(x * 1.375) for pick, x in zip(PICKS, inputs)]

    check_against_eager(target, fn, *(torch.randn(3, 12, 10, dtype=dtype) for _ in PICKS), dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_maximum_that_gates_its_own_input(any_target, checkpoints):
    def gate(x):
        v = x * 1.375
        return v.detach() * v.amax((1, 2), keepdim=True), v.amax(2)

    def fn(x):
        return checkpoint(gate, x, use_reentrant=False) if checkpoints else gate(x)

    x = torch.randn(3, 24, 20).half()
    gradient = any_target.run(fn, x, grad=True).outputs[-1]
    expected = evaluate(fn, any_target.place(x), grad=True)[-1]
    assert gradient.isfinite().all()
    assert torch.equal(gradient != 0, expected != 0)


def test_elements_that_are_in_memory_are_not_stored_again(triton):
    def fn(x, mask):
        return x.masked_fill(mask, float("-inf")).relu().amax(1)

    args = torch.randn(4, 40).half(), torch.rand(4, 40) > 0.5
    ours, stock = check_against_eager(triton, fn, *args), triton.run(fn, *args, grad=True, backend="inductor")
    assert ours.code.count("tl.store(") == stock.code.count("tl.store(") > 0
