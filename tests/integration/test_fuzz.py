"""A few fixed seeds of the fuzzer, and proof that it can tell right from wrong."""

import os
import time

import pytest
import torch

from inductor_ext._core.decisions import collecting_decisions
from inductor_ext.lowerings import FAMILIES
from tests.fuzz import __main__ as command
from tests.fuzz.check import TARGETS, Outcome, check
from tests.fuzz.draw import draw
from tests.fuzz.families import STEPS, steps_from_probes
from tests.fuzz.program import Program
from tests.fuzz.reference import why_wrong
from tests.fuzz.worker import Lost, Worker

POOLED = """
def program(x0):
    top, where = F.adaptive_max_pool2d(x0 * 3, 3, return_indices=True)
    return [top.tanh(), where]

CALLS = [[Input((2, 3, 10, 11), {kind!r}, 0, order=(0, 2, 3, 1), offset=1)]]
GRAD, DYNAMIC = True, False
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_fixed_seeds(any_target, seed):
    name = {"cpu": "interpreter", "cuda": "gpu"}[any_target.device] if any_target.name == "triton" else any_target.name
    source = draw(100 * list(TARGETS).index(name) + seed, TARGETS[name].most_elements)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check(source, TARGETS[name], "inductor_ext", slow_seconds=600).fault is None, source


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_fuzzed(family):
    assert draw(1, 5000, [family]) != draw(1, 5000, [name for name in FAMILIES if name != family])


def test_a_family_with_no_steps_is_fuzzed_through_its_probes(cpp, monkeypatch):
    monkeypatch.setitem(STEPS, "softmax", steps_from_probes(FAMILIES["softmax"]))
    source = draw(3, 5000, ["softmax"])
    with collecting_decisions() as decisions:
        assert check(source, TARGETS["cpp"], "inductor_ext", slow_seconds=600).fault is None, source
    assert "probe('safe softmax'" in source
    assert FAMILIES["softmax"].ops[0] in [each.op for each in decisions]


def test_a_seed_always_gives_the_same_program():
    assert draw(7, 5000) == draw(7, 5000) != draw(8, 5000)


@pytest.mark.parametrize(
    ("kind", "name", "spoil"),
    [
        ("f32", "output 0", lambda x: x[0, 0, 0, 0].add_(1e-4)),
        ("f64", "output 0", lambda x: x.copy_(x.float())),
        ("bf16", "output 0", lambda x: x.mul_(1.05)),
        ("f32", "output 0", lambda x: x[0, 0, 0, 0].fill_(torch.nan)),
        ("f32", "output 1", lambda x: x[0, 0, 0, 0].add_(1)),
        ("f32", "the gradient of x0", lambda x: x.copy_(x.roll(1, -1))),
        ("f32", "x0 after the call", lambda x: x[0, 0, 0, 0].zero_()),
    ],
)
def test_eager_is_right_and_a_spoilt_result_is_not(kind, name, spoil):
    source = POOLED.format(kind=kind)
    program = Program(source)
    (call,) = program.calls
    results = program.results(program.function, program.arguments(call))
    assert why_wrong(source, call, results) is None
    spoil(results[name])
    assert why_wrong(source, call, results).startswith(name)


@pytest.mark.parametrize(
    ("ours", "stock", "verdict"),
    [
        (Outcome(None, 59), Outcome("unused"), command.PASSED),
        (Outcome(None, 61), Outcome(None), command.SLOW),
        (Outcome("raised"), Outcome(None), command.OURS),
        (Outcome("raised"), Outcome("raised"), command.BOTH_FAIL),
        (Outcome("raised"), Outcome("wrong", is_wrong_value=True), command.OURS),
        (Outcome("wrong", is_wrong_value=True), Outcome(None), command.OURS),
        (Outcome("wrong", is_wrong_value=True), Outcome("raised"), command.BOTH_WRONG),
    ],
)
def test_verdicts(ours, stock, verdict):
    class Scripted:
        def call(self, function, source, target, backend, slow, timeout):
            return stock if backend == "inductor" else ours

    assert command.examine(Scripted(), "", TARGETS["cpp"], slow=60).verdict == verdict


@pytest.mark.slow
def test_a_worker_that_crashes_or_hangs_is_replaced():
    worker = Worker(interprets=False)
    with pytest.raises(Lost, match="died with exit code -6"):
        worker.call(os.abort, timeout=300)
    assert worker.call(abs, -3, timeout=300) == 3
    with pytest.raises(Lost, match="had not finished after 1 s"):
        worker.call(time.sleep, 600, timeout=1)


def test_a_run_goes_on_after_eager_hangs_in_a_draw(monkeypatch, capsys):
    def call(self, function, first, *args, timeout):
        if function is draw and first == 2:
            raise Lost("it had not finished")
        return "" if function is draw else Outcome(None)

    monkeypatch.setattr(Worker, "call", call)
    assert command.main(["--target", "cpp", "--start", "1", "--count", "3"]) == 0
    printed = capsys.readouterr().out
    assert "cpp: 2 passed" in printed
    assert f"cpp: 1 {command.EAGER_FAILS}: 2" in printed


@pytest.mark.slow
def test_a_replay_prints_its_program(triton, capsys):
    assert command.main(["--target", "interpreter", "--seed", "8", "--family", "softmax", "--jobs", "1"]) == 0
    printed = capsys.readouterr().out
    assert draw(8, TARGETS["interpreter"].most_elements, ["softmax"]) in printed
    assert "interpreter: 1 passed" in printed
