"""What the tests of attention share: operands, and a check against float64 that takes eager's error as its limit."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext._core.decisions import collecting_decisions
from inductor_ext._measure.accuracy import Difference, relative_error
from tests.support.harness import evaluate, evaluate_in_float64, layout_of

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32


def operands(batch=(2, 3), queries=21, keys=27, width=16, value_width=None, dtype=f32):
    sizes = [(queries, width), (keys, width), (keys, value_width or width)]
    return [torch.randn(*batch, *size).to(dtype) for size in sizes]


def math_sdpa(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def is_later(scores):
    """For each query and key, whether the key comes after the query. The last query sees all keys."""
    query, key = (torch.arange(-length, 0, device=scores.device) for length in scores.shape[-2:])
    return key > query[:, None]


def checked(target, fn, *args, grad=True, **kwargs):
    """Returns the run, and the decision on each softmax that lies between two products."""
    run, decisions = _run_with_decisions(target, fn, *args, grad=grad, **kwargs)
    assert_as_exact_as_eager(target, run.outputs, fn, args, grad)
    return run, decisions


def fused(target, fn, *args, grad=True, **kwargs):
    """Checks that our kernels compute all products of ``fn``, and that their results are right."""
    run, decisions = checked(target, fn, *args, grad=grad, **kwargs)
    _assert_fused(run, decisions)
    return run


def fused_over_draws(target, fn, draws):
    """Checks what ``fused`` does in training, but judges each output by its error over all ``draws``."""
    _assert_fused(*_run_with_decisions(target, fn, *draws[0], grad=True))
    compiled = target.compile(fn)
    results = [
        _with_references(target, evaluate(compiled, target.place(*args), grad=True), fn, args, grad=True)
        for args in draws
    ]
    stacked = [map(torch.stack, zip(*of_output)) for of_output in zip(*results)]
    _assert_errors_within(_limit_for_many, stacked)


def assert_as_exact_as_eager(target, outputs, fn, args, grad):
    _assert_errors_within(_limit, _with_references(target, outputs, fn, args, grad))


def _run_with_decisions(target, fn, *args, **kwargs):
    with collecting_decisions() as decisions:
        run = target.run(fn, *args, **kwargs)
    return run, [each for each in decisions if str(each.op) == "inductor_ext.attention.default"]


def _assert_fused(run, decisions):
    assert {each.choice for each in decisions} == {"Triton tile kernel"}, [each.reason for each in decisions]
    assert "extern_kernels." not in run.code


def _with_references(target, outputs, fn, args, grad):
    """Returns each output with its values in float64 and in eager, after checking that it has eager's form."""
    exact, eager = evaluate_in_float64(fn, args, grad), evaluate(fn, target.place(*args), grad)
    assert [(each.dtype, each.shape) for each in outputs] == [(each.dtype, each.shape) for each in eager]
    assert layout_of(outputs[0]) == layout_of(eager[0])
    return list(zip(outputs, exact, eager))


def _assert_errors_within(limit, results):
    for number, (got, want, rival) in enumerate(results):
        ours, eagers = (relative_error(Difference(each.cpu(), want)) for each in (got, rival))
        assert eagers < 0.1, "eager itself is far from float64, so this case shows nothing"
        assert ours <= limit(got, eagers), f"output {number} is off by {ours:.2e}, and eager's by {eagers:.2e}"


def _limit(result, eagers):
    """The error of a few numbers is luck, so those get room."""
    if result.numel() < 100:
        return max(2 * eagers, 8 * torch.finfo(result.dtype).eps)
    return _limit_for_many(result, eagers) + 1e-12


def _limit_for_many(result, eagers):
    """The error of float32 depends on the order of the sums, so that type gets room."""
    return eagers * (2 if result.dtype == f32 else 1.05)
