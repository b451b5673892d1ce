"""``explain``, ``compare`` and the probes of ``doctor``."""

import collections
import copy
import decimal
import functools
import inspect
import json
import re
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

from inductor_ext import SettingsError, compare, explain, generated_code
from inductor_ext._reports import probes
from inductor_ext._reports import verdict as verdicts
from inductor_ext._reports.contest import Contender
from inductor_ext._reports.gain import verdict_line
from inductor_ext._reports.subject import Subject
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.pool import portable as pool_portable
from tests.support.harness import INF, NAN, safe_softmax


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
        torch.compile(fn, backend="eager")(x.double())  # The function can still be recompiled once more.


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


@pytest.mark.slow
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
    outcomes = [verdicts.Outcome({"output": torch.tensor(each)}) for each in (got, want)]
    verdict = verdicts.judge(*outcomes, torch.finfo(torch.float32).eps, None)
    assert mismatch in verdict.mismatch if mismatch else verdict.mismatch is None


def test_the_error_of_a_large_tensor_covers_all_its_parts():
    want = torch.ones(1000, 1000).mT
    got = want.contiguous()
    got[-1, -1] += 30
    assert verdicts.judge(
        *(verdicts.Outcome({"output": each}) for each in (got, want)), 1, None
    ).error == pytest.approx(0.03)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__hidden", "late", "value")

    def __init__(self, value=None, hidden=None):
        self.value, self.__hidden = value, hidden


class Tagged(dict):
    def __init__(self, tag):
        self.tag = tag


def cycle(value):
    box = Box(value=value)
    box.around = [box]
    return box


def mismatch_of(eager, compiled, *args, backward=False):
    """What ``compare`` would say of a backend that turned the function ``eager`` into ``compiled``."""
    with Subject(eager, args, backward) as subject:
        outcomes = []
        for fn in (compiled, eager):
            subject.state.restore()
            outcomes.append(verdicts.Outcome.of(subject.call(fn), subject.state))
    return verdicts.judge(*outcomes, torch.finfo(torch.float32).eps, None).mismatch


HOLDERS = {  # Each puts a tensor, or a value that depends on it, at the given path.
    "object": (lambda x: Box(inner=[Box(value=x)]), "output.inner[0].value"),
    "slot": (lambda x: Slotted(x), "output.value"),
    "private slot": (lambda x: Slotted(hidden=x), "output._Slotted__hidden"),
    "namespace": (lambda x: types.SimpleNamespace(value=x), "output.value"),
    "attribute of a dict": (Tagged, "output.tag"),
    "cycle": (cycle, "output.value"),
    "deque": (lambda x: collections.deque([x]), "output[0]"),
    "key": (lambda x: {x + 0: None}, "output.items()[0][0]"),
    "distribution": (lambda x: torch.distributions.Normal(torch.zeros(3), x), "output.scale"),
    "closure": (lambda x: lambda: x, "output.__closure__['x']"),
    "method": (lambda x: (x + 0).add, "output.__reduce__()"),
    "partial": (lambda x: functools.partial(torch.add, x), "output.__reduce__()"),
    "nested tensor": (lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged), "output[0]"),
    "array": (lambda x: x.numpy()[::-1].astype(">f4"), "output[...]"),
    "array of integers": (lambda x: x.numpy().astype("uint16"), "output[...]"),
    "array of strings": (lambda x: x.numpy().astype(str), "output[...][0]"),
    "array of objects": (lambda x: np.array([Box(value=x)]), "output[...][0].value"),
    "masked array": (lambda x: np.ma.array([0, 0, 0], mask=x.numpy() > 1), "output._mask[...]"),
    "NumPy scalar": (lambda x: np.longdouble(x.sum().item()), "output[...]"),
    "string": (lambda x: str(x), "output"),
    "complex": (lambda x: x.sum().item() * 1j, "output"),
    "huge float": (lambda x: x.sum().item() * 1e100, "output"),
    "huge integer": (lambda x: 10**30 + int(x[0]), "output"),
    "decimal": (lambda x: decimal.Decimal(int(x[0])), "output.__reduce__()"),
    "set": (lambda x: {int(x[0])}, "only eager has output{1}"),
    "None": (lambda x: None if x[0] == 1 else x, "output: it is torch.float32[3], and eager's is None"),
    "type": (lambda x: [x] if x[0] == 1 else (x,), "output: it is a tuple, and eager's is a list"),
    "other keys": (lambda x: {int(x[0]): 0}, "only eager has output[1]"),
    "more items": (lambda x: [0] * int(x[0]), "eager does not have output[1]"),
}


def test_an_input_may_be_a_nested_tensor():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert mismatch_of(lambda x: x.sin().values(), lambda x: x.sin().values(), x) is None
    assert mismatch_of(lambda x: x.sin().values(), lambda x: x.cos().values(), x).startswith("output")


@pytest.mark.parametrize("name", HOLDERS)
def test_a_difference_is_found_wherever_an_output_holds_it(name):
    hold, message = HOLDERS[name]
    x = torch.ones(3)
    assert mismatch_of(hold, lambda x: hold(x + 0), x) is None
    assert mismatch_of(hold, lambda x: hold(x + 1), x).startswith(message)


def test_keys_and_attributes_are_paired_by_name_and_not_by_order():
    def fn(x):
        return {"a": x + 1, "b": Box(c=x * 2, d=x * x)}

    x = torch.randn(3, requires_grad=True)
    assert mismatch_of(fn, lambda x: {"b": Box(d=x * x, c=x * 2), "a": x + 1}, x, backward=True) is None
    assert "output['b'].c" in mismatch_of(fn, lambda x: {"a": x + 1, "b": Box(d=x * 2, c=x * x)}, x)


@pytest.mark.parametrize(
    "make", [threading.Lock, lambda: (x for x in ()), lambda: {Box()}, lambda: torch.ones(1, device="meta")]
)
def test_what_cannot_be_checked_does_not_match(make):
    def fn(x):
        return x + 1, Box(odd=make())

    assert mismatch_of(fn, fn, torch.ones(3)).startswith("could not be checked: output[1].odd is a ")


def test_gradients_flow_from_tensors_inside_an_object():
    def fn(x):
        return x + 1, Box(value=x * 2)

    x = torch.ones(3, requires_grad=True)
    for wrong in (lambda x: x + x.detach(), lambda x: 2 * x.detach()):
        mismatch = mismatch_of(fn, lambda x, wrong=wrong: (x + 1, Box(value=wrong(x))), x, backward=True)
        assert mismatch.startswith("argument gradient 0")


CHANGES = {  # Each changes a cache, and is found under the given name.
    "rebound": (lambda cache, x: setattr(cache, "keys", torch.cat([cache.keys, x])), "arguments[0].keys"),
    "in place": (lambda cache, x: cache.keys.add_(x), "changed tensor 0"),
    "appended": (lambda cache, x: cache.window.append(x + 0), "arguments[0].window[0]"),
    "slot": (lambda cache, x: setattr(cache.layer, "late", cache.layer.value + x), "arguments[0].layer.late"),
    "count": (
        lambda cache, x: setattr(cache.layer, "value", cache.layer.value + int(x[0])),
        "arguments[0].layer.value",
    ),
    "array": (lambda cache, x: np.add(cache.array, x.numpy(), out=cache.array), "arguments[0].array[...]"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_an_argument_are_checked_and_undone(name):
    change, path = CHANGES[name]

    def step(cache, x, error=0):
        change(cache, x + error)

    cache = Box(keys=torch.ones(3), window=collections.deque(), layer=Slotted(0), array=np.ones(3))
    cache.lock = threading.Lock()  # It cannot be checked, but it is no result either.
    assert mismatch_of(step, step, cache, torch.ones(3)) is None
    assert mismatch_of(step, functools.partial(step, error=1), cache, torch.ones(3)).startswith(path)
    assert cache.keys.tolist() == cache.array.tolist() == [1, 1, 1]
    assert (len(cache.window), cache.layer.value, hasattr(cache.layer, "late")) == (0, 0, False)


def test_a_tensor_that_a_module_keeps_is_checked():
    model = nn.Identity()

    def step(x):
        model.kept = x * 2

    assert mismatch_of(step, step, torch.ones(3)) is None
    assert ".kept: an error" in mismatch_of(step, lambda x: step(x + 1), torch.ones(3))


def test_compare_finds_a_wrong_kernel_behind_objects(monkeypatch):
    def fn(x, cache):
        pooled = F.adaptive_avg_pool2d(x, (3, 4))
        cache.keys = torch.cat([cache.keys, pooled])
        return Box(normal=torch.distributions.Normal(pooled, 1.0), array=pooled.numpy(), label="pooled")

    monkeypatch.setattr(pool_portable, "average", pool_portable.maximum)
    report = compare(fn, torch.randn(1, 2, 20, 27), Box(keys=torch.zeros(1, 2, 3, 4)))
    assert [each.name for each in report.contenders if each.mismatch] == ["inductor_ext"]
    assert not report.matches
    assert "inductor_ext: output.array[...]: an error" in str(report)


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
    if name == "attention" and any_target.name != "triton":
        assert (cell.fault, cell.choice) == (None, "stock" if any_target.name == "vulkan" else "ATen")
        return
    if probes.PROBES[name] in FAMILIES["depthwise"].probes.values() and any_target.name == "cpp":
        assert (cell.fault, cell.choice) == (None, "stock")
        return
    assert (cell.fault, cell.generators) == (None, [any_target.name])
    is_plain_softmax = "softmax" in name and name != "safe softmax"
    stays_decomposed = is_plain_softmax and any_target.name != "triton"
    assert cell.choice in (["stock"] if stays_decomposed else ["Triton tile kernel", "Inductor IR"])


def test_a_probe_notices_a_lost_lowering_and_a_wrong_one(cpp, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES["pool"].decompositions, torch.ops.aten._adaptive_avg_pool2d.default)
        assert probes.try_out("adaptive average pool", "cpu", {}).fault == "the op did not reach its lowering"
    monkeypatch.setattr(pool_portable, "average", pool_portable.maximum)
    assert "exceeds the tolerance" in probes.try_out("adaptive average pool", "cpu", {}).fault


class Layers(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(depth))

    def forward(self, x, *, scale=1.0, mode="sum"):
        for layer in self.layers:
            x = F.adaptive_avg_pool2d(layer(x), (7, 6))
        print(end="")
        return getattr(x * scale, mode)(-1)


def test_explain_groups_equal_layers_and_lists_the_rest(cpp, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with torch.no_grad():
        report = explain(Layers(24), x=torch.randn(2, 9, 6), scale=2.0, kwargs={"mode": "amax"})
    assert (len(report.ops), report.grad_mode, report.backward) == (24, "no_grad", False)
    assert {(op.op, op.calls, op.by) for op in report.left} == {
        ("addmm", 24, "library"),
        ("mul", 1, "stock"),
        ("amax", 1, "stock"),
    }
    (broken,) = report.graph_breaks
    assert (broken.file, broken.code) == (__file__, 'print(end="")')
    lines = str(report).splitlines()
    assert len(lines) < 24
    assert "no_grad" in lines[0]
    assert [line.split()[:2] for line in lines if "24x" in line] == [["24x", "adaptive_avg_pool"], ["24x", "addmm"]]
    assert f"test_reports.py:{broken.line}" in lines[-2]


def test_explain_says_why_nothing_of_ours_was_compiled(cpp):
    def fn(x, weight):
        for _ in range(2):  # At a break inside a loop, Dynamo gives up the whole function.
            x = x + 1
            torch._dynamo.graph_break()
        return F.conv2d(x, weight)

    x, weight = torch.ones(1, 2, 5, 5), torch.ones(3, 2, 2, 2)
    skipped, dense = explain(fn, x, weight), explain(lambda: F.conv2d(x, weight))
    assert [each.code for each in skipped.graph_breaks] == ["torch._dynamo.graph_break()"]
    assert all(
        text in str(dense) for text in ("No op of", "we take only depthwise", "gradients enabled", "no graph break")
    )


def test_keyword_inputs_get_gradients_and_are_checked_and_restored():
    def step(*, x, cache, error=0):
        cache.keys = cache.keys + 1 + error
        return x * (1 + error)

    x, cache = torch.ones(3, requires_grad=True), Box(keys=torch.zeros(2))
    with Subject(step, (), True, {"x": x * 2, "cache": cache}) as subject:
        results = subject.call(subject.eager)
        assert (len(results.argument_gradients), results.parameter_gradients) == (1, [])
        assert subject.state.contents()["keywords['cache'].keys"].tolist() == [1, 1]
    assert (cache.keys.tolist(), x.grad) == ([0, 0], None)


@pytest.mark.parametrize("report", [explain, compare, generated_code])
def test_an_input_that_is_given_twice_is_named(report):
    with pytest.raises(TypeError, match="the input x was given both"):
        report(Layers(1), x=1, kwargs={"x": 2})


def test_generated_code_takes_keyword_inputs():
    def fn(x, target, mode):
        return getattr(x, mode)() + target

    text = generated_code(fn, x=torch.ones(3), mode="tanh", kwargs={"target": 17.5}, target="cpp")
    assert all(each in text for each in ("tanh", "17.5"))


def test_compare_ends_with_a_verdict_and_prints_nothing_itself(cpp, capfd):
    def fn(x, *, mode):
        return F.interpolate(x, scale_factor=2, mode=mode) @ torch.ones(54, 5)

    report = compare(fn, x=torch.randn(1, 2, 20, 27), kwargs={"mode": "bilinear"}, skip_families=True)
    assert [each.name for each in report.contenders] == ["eager", "inductor", "inductor_ext"]
    _, stock, ours = report.contenders
    assert all(each.spread_seconds > 0 for each in report.contenders)
    assert 0 < report.untouched_share < 1
    last_line = str(report).splitlines()[-1]
    assert last_line.startswith(f"Verdict: {stock.seconds / ours.seconds:.2f}x the speed of stock")
    assert last_line.endswith(f"we cannot touch {report.untouched_share:.0%} of the time.")
    assert not re.search(r"(?i)profiler|\.cpp:", "".join(capfd.readouterr()))


def contender(name, milliseconds, spread=0.1, mismatch=None):
    return Contender(name, mismatch, seconds=milliseconds and milliseconds / 1e3, spread_seconds=spread / 1e3)


@pytest.mark.parametrize(
    ("stock", "ours", "families", "words"),
    [
        (
            contender("inductor", 15),
            contender("inductor_ext", 10),
            {"index": 10.1, "pool": 9, "loss": 12.5},
            "1.50x the speed of stock; loss saves 20%, pool costs 11%; within noise: index; we cannot touch 60% of",
        ),
        (
            contender("inductor", 11, spread=2),
            contender("inductor_ext", 10),
            {},
            "1.10x the speed of stock, but the noise exceeds that difference; no op of ours is in use; we cannot",
        ),
        (
            contender("inductor", None, 0, "raised"),
            contender("inductor_ext", 10),
            {},
            "2.00x the speed of eager; stock fails",
        ),
        (contender("inductor", 15), contender("inductor_ext", 1, 0, "wrong"), {}, "inductor_ext does not give eager's"),
    ],
    ids=["gain", "noise", "stock fails", "mismatch"],
)
def test_the_words_of_the_verdict(stock, ours, families, words):
    without = [contender(f"without {family}", time) for family, time in families.items()]
    assert verdict_line([contender("eager", 20), stock, ours, *without], 0.6, bool(families)).startswith(words)


def test_contenders_that_live_side_by_side_leave_nothing_in_dynamos_cache():
    def fn(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y

    with (
        Subject(fn, [torch.ones(3)], False) as subject,
        subject.compiled("eager") as one,
        subject.compiled("eager") as other,
    ):
        subject.call(one), subject.call(other)
        assert len(_debug_get_cache_entry_list(fn.__code__)) == 2
    assert not _debug_get_cache_entry_list(fn.__code__)
