"""Softmaxes and losses at sizes whose plans the interpreter is too slow to reach."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from inductor_ext._measure.accuracy import Difference, in_float64, relative_error
from inductor_ext.benchmarks.attention import with_backward
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import WORKLOADS
from tests.gpu.test_gpu import needs_memory

ROWWISE = [each for each in WORKLOADS + sweep(160, seed=2) if each.rowwise]


@pytest.mark.parametrize("workload", ROWWISE, ids=lambda each: each.name)
def test_results_are_as_near_to_float64_as_eagers(gpu, workload):
    fn, make = workload.shrunk(20_000_000).build(torch.device("cuda"))
    compiled, args = gpu.compile(fn, dynamic=workload.dynamic or None), make()
    if workload.has_backward:
        fn, compiled = with_backward(fn), with_backward(compiled)
    results = compiled(*args), fn(*args), fn(*in_float64(args))
    for ours, eager, exact in zip(*map(tree_leaves, results), strict=True):
        allowed = max(2 * relative_error(Difference(eager, exact)), 4 * torch.finfo(ours.dtype).eps)
        assert relative_error(Difference(ours, exact)) <= allowed
    assert all(map(torch.equal, tree_leaves(compiled(*args)), tree_leaves(results[0])))


def test_logits_of_over_two_billion_elements(gpu):
    needs_memory(60)
    logits = torch.randn(43000, 50257, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(50257, (43000,), device="cuda")

    def losses_and_gradient(fn, logits, labels):
        losses = fn(logits, labels)
        return losses, *torch.autograd.grad(losses.sum(), logits)

    def fn(logits, labels):
        return F.cross_entropy(logits.float(), labels, reduction="none")

    ours = losses_and_gradient(gpu.compile(fn), logits, labels)
    eager = losses_and_gradient(fn, logits[-300:], labels[-300:])  # Element 2**31 is in these rows.
    torch.testing.assert_close([each[-300:] for each in ours], list(eager))


def test_a_temperature_on_the_cpu(gpu):
    def fn(logits, labels, temperature):
        return F.cross_entropy(logits / temperature, labels), (logits.flip(0) * temperature).softmax(-1)

    logits, labels = gpu.place(torch.randn(8, 300), torch.randint(300, (8,)))
    args = logits.requires_grad_(), labels, torch.tensor(0.7)
    ours, eager = (each(*args) for each in (gpu.compile(fn), fn))
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(*(torch.autograd.grad(each[0] + each[1][0, 0], logits) for each in (ours, eager)))
