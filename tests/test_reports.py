"""``explain``, ``compare`` and the probes of ``doctor``."""

import copy
import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from inductor_ext import SettingsError, compare, explain
from inductor_ext._reports import accuracy, probes
from inductor_ext._reports.subject import Subject
from inductor_ext.lowerings import FAMILIES, pool_portable
from tests.harness import INF, NAN, safe_softmax


def block(x, weight):
    pooled = F.adaptive_avg_pool2d(x.relu(), (3, 4)).tanh()
    scores = safe_softmax(x * 2, -1)
    return pooled, scores, F.conv_transpose1d(x[0], weight)  # [bold]


def line_of(text):
    lines, first = inspect.getsourcelines(block)
    return first + next(number for number, line in enumerate(lines) if text in line)


def operands(target):
    return target.place(torch.randn(1, 2, 20, 27), torch.randn(20, 2, 3))


def test_explain_gives_line_choice_fusion_and_source(triton, tmp_path):
    report = explain(block, *operands(triton), options=triton.options)
    conv, pool, softmax = sorted(report.ops, key=lambda op: op.family)
    assert [(op.file, op.line) for op in (pool, softmax, conv)] == [
        (__file__, line_of(each)) for each in ("adaptive", "softmax(", "transpose")
    ]
    assert (conv.choice, conv.reason, conv.kernels) == ("stock", "it is transposed", [])
    assert (pool.choice, pool.fused_with, softmax.fused_with) == ("Triton tile kernel", ["relu", "tanh"], ["mul"])
    assert "# inductor_ext: adaptive_avg_pool" in report.kernels[pool.kernels[0]]
    assert "# inductor_ext: safe_softmax" in report.kernels[softmax.kernels[0]]
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["version"], saved["ops"][0]["code"][-6:]) == (1, "[bold]")
    assert "[bold]" in str(report)


def test_explain_covers_the_backward_and_disabled_families(triton):
    x, weight = operands(triton)
    report = explain(
        block, x.requires_grad_(), weight, backward=True, options={**triton.options, "ext.disable": "softmax"}
    )
    found = {op.op: (op.line, op.reason if op.choice == "stock" else op.kernels[0][:2]) for op in report.ops}
    assert found["inductor_ext.safe_softmax"] == (line_of("softmax("), "its family is disabled")
    assert found["inductor_ext.adaptive_avg_pool_backward"] == (line_of("adaptive"), "1/")
    assert x.grad is None


def test_explain_works_on_a_cache_hit_and_leaves_compiled_functions_alone(cpp):
    def fn(x):
        y = F.adaptive_max_pool2d(x, (2, 3))
        torch._dynamo.graph_break()
        return y

    x = torch.randn(1, 2, 20, 27)
    with (
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
        torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True),
    ):
        compiled = torch.compile(fn, backend="inductor_ext")
        compiled(x)
        for _ in range(3):
            (op,) = explain(fn, x).ops
            assert op.kernels[0].startswith("cpp_fused")
        counters.clear()
        compiled(x)
        assert not counters["stats"]["unique_graphs"]
        torch.compile(fn, backend="eager")(x.double())  # its second recompile is still to be had


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.history = nn.BatchNorm2d(2), []
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x, steps):
        self.level = self.level + 1
        self.history.append(1)
        steps.add_(1)
        return F.dropout(F.adaptive_avg_pool2d(self.norm(x), (3, 4)), 0.5) * self.level


def test_a_subject_restores_all_that_a_call_changes():
    model, x, steps, hidden = Stateful(), torch.randn(2, 2, 9, 9), torch.zeros(3), torch.ones(4)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pending = (torch.ones(3, requires_grad=True) * steps).sum()

    def fn(x, steps):
        hidden[1:].mul_(2)
        x.unsqueeze_(0)
        model(x[0], steps).sum().backward()

    with Subject(fn, (x, steps), backward=False) as subject:
        subject.call(subject.eager)
        assert model.history == [1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (x.dim(), steps.tolist(), hidden.tolist(), model.history, model.norm.weight.grad) == (
        4,
        [0] * 3,
        [1] * 4,
        [],
        None,
    )
    assert torch.equal(torch.get_rng_state(), generator)
    pending.backward()


def test_compare_in_training(target, tmp_path):
    if target.options:
        pytest.skip("the interpreter's launches and times say nothing")
    model = Stateful().to(target.device)
    x, steps = target.place(torch.randn(2, 2, 20, 27), torch.zeros(3))
    before = copy.deepcopy(model.state_dict())
    report = compare(model, x.requires_grad_(), steps, backward=True)
    eager, stock, ours, without = report.contenders
    assert [each.name for each in report.contenders] == ["eager", "inductor", "inductor_ext", "without pool"]
    assert report.matches, report
    assert ours.error < 1e-4
    assert 0 < stock.launches == without.launches
    assert ours.launches < stock.launches or target.device == "cuda"
    assert all(each.peak_bytes >= x.nbytes and each.seconds > 0 for each in report.contenders)
    assert (eager.compile_seconds, ours.compile_seconds > ours.seconds) == (None, True)
    assert report.flops == 2 * 4 * (20 + 3 - 1) * (27 + 4 - 1)
    assert 2 * x.nbytes < report.bytes < 3 * x.nbytes
    assert any("batch_norm" in name for name in report.uncounted)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (steps.tolist(), x.grad, model.norm.weight.grad) == ([0] * 3, None, None)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["contenders"][2]["launches"] == ours.launches
    assert "without pool" in str(report)


@pytest.mark.parametrize(
    ("got", "want", "mismatch"),
    [
        ([1.0, NAN, -INF], [1.0, NAN, -INF], None),
        ([1.0, 2.00001], [1.0, 2.0], None),
        ([1.0, 2.1], [1.0, 2.0], "exceeds the tolerance"),
        ([1.0, NAN], [1.0, 0.0], "NaNs or infinities"),
        ([INF], [-INF], "NaNs or infinities"),
        ([1e-2], [0.0], "exceeds the tolerance"),
        ([1.0], [1.0, 1.0], "and eager's is torch.float32[2]"),
        ([*range(9999), 0], [*range(10000)], "exceeds the tolerance of 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_counts_as_a_mismatch(got, want, mismatch):
    outcomes = [accuracy.Outcome([torch.tensor(each)], [], [], []) for each in (got, want)]
    verdict = accuracy.judge(*outcomes, torch.finfo(torch.float32).eps, None)
    assert mismatch in verdict.mismatch if mismatch else verdict.mismatch is None


@pytest.mark.parametrize("report", [explain, compare])
def test_bad_calls_name_their_cause(report):
    x = torch.ones(3)
    with pytest.raises(SettingsError, match="unknown word 'pools'"):
        report(torch.neg, x, options={"ext.disable": "pools"})
    with pytest.raises(TypeError, match="must be a function or a module, not Tensor"):
        report(x)
    with pytest.raises(ValueError, match="no output requires a gradient"):
        report(torch.neg, x, backward=True)
    with pytest.raises(ValueError, match="lazy parameters"):
        report(nn.LazyLinear(2), x)
    with pytest.raises(IndexError):
        report(lambda x: x.add_(1)[5], x)
    assert x.tolist() == [1, 1, 1]


def test_every_op_of_ours_has_a_probe():
    assert {probe.op for probe in probes.PROBES.values()} == {op for each in FAMILIES.values() for op in each.ops}


@pytest.mark.parametrize("name", probes.PROBES)
def test_no_op_loses_its_lowering_on_any_target(any_target, name):
    cell = probes.try_out(name, any_target.device, {**any_target.options, **any_target.settings})
    assert (cell.fault, cell.generators) == (None, [any_target.name])
    assert cell.choice in ("Triton tile kernel", "Inductor IR")


def test_a_probe_notices_a_lost_lowering_and_a_wrong_one(cpp, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES["pool"].decompositions, torch.ops.aten._adaptive_avg_pool2d.default)
        assert probes.try_out("adaptive average pool", "cpu", {}).fault == "the op did not reach its lowering"
    monkeypatch.setattr(pool_portable, "average", pool_portable.maximum)
    assert "exceeds the tolerance" in probes.try_out("adaptive average pool", "cpu", {}).fault
