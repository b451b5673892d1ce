"""The commands and the demo, run as their users run them. ``test_trace.py`` has the ``trace`` command."""

import dataclasses
import json
import re
import sys

import pytest
import torch

from inductor_ext._cli.main import main
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext._measure.accuracy import Difference
from inductor_ext._reports import probes
from inductor_ext.benchmarks.measure import bytes_of, measure
from inductor_ext.benchmarks.models.measure import Figures, ModelResult
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import WORKLOADS
from inductor_ext.lowerings.pool import portable as pool_portable
from tests.support.harness import python


@pytest.mark.slow
def test_benchmark_checks_times_saves_and_plots(tmp_path):
    files = "--json", tmp_path / "times.json", "--plot", tmp_path / "times.svg"
    done = python("-m", "benchmarks", "avg_small_odd", "--device", "cpu", *files)
    report = json.loads((tmp_path / "times.json").read_text())
    (result,) = report["results"]
    assert report["version"] == 1
    assert (result["name"], list(result["microseconds"])) == ("avg_small_odd", ["copy", "eager", "stock", "ours"])
    assert "ours" not in result["wrong"]
    assert "avg_small_odd" in done.stdout
    assert ">avg_small_odd<" in (tmp_path / "times.svg").read_text()


@pytest.mark.slow
def test_a_symbolic_workload_is_planned_for_its_own_sizes():
    workload = next(each for each in WORKLOADS if each.name == "softmax_128")
    with torch._inductor.config.patch(fx_graph_cache=True), collecting_decisions() as decisions:
        for length in (399, 64):
            measure(dataclasses.replace(workload, shape=(2, 3, 5, length)), torch.device("cpu"), True, "auto")
    assert len(decisions) == 2  # A graph from the cache makes no decision.


def test_benchmark_names_an_unknown_workload():
    done = python("-m", "benchmarks", "nonesuch", check=False)
    assert done.returncode == 2
    assert "no workload starts with 'nonesuch'" in done.stderr


@pytest.mark.slow
def test_the_benchmark_of_models_checks_times_saves_and_plots(tmp_path):
    files = "--json", tmp_path / "models.json", "--plot", tmp_path / "models.svg"
    done = python("-m", "benchmarks", "--models", "deberta", "--device", "cpu", *files)
    report = json.loads((tmp_path / "models.json").read_text())
    (result,) = map(ModelResult.from_json, report["models"])
    assert (report["version"], report["results"], result.name) == (1, [], "deberta")
    assert 0 < result.ours.errors[0] < 1e-5 and result.ours.compile_seconds > result.ours.wall_seconds > 0
    assert "| DeBERTa-v2 " in done.stdout and "Device ms" not in done.stdout
    assert ">DeBERTa-v2<" in (tmp_path / "models.svg").read_text()


def test_a_model_is_wrong_if_it_is_far_beyond_eagers_error():
    def is_wrong(*errors):
        return Figures(1, 1, None, None, list(errors), eager_errors=[0.01, 0.02]).is_wrong

    assert not is_wrong(0.015, 0.035)
    assert is_wrong(0.025, 0.01) and is_wrong(0.01, 0.05) and is_wrong(float("nan"), 0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--models", "nonesuch"], "no model starts with 'nonesuch'; they are vit, "),
        (["--models", "--dynamic"], "--dynamic does not apply to --models"),
        (["--models", "--jobs", "0"], "--jobs must be 1 or more"),
        (["--jobs", "2"], "--jobs applies only to --models"),
        (["--models", "resnet", "gpt2"], "run pip install timm\n"),
    ],
)
def test_the_benchmark_of_models_names_what_is_wrong_with_its_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_repeats_and_varies():
    drawn = sweep(100, seed=0)
    assert drawn[:10] == sweep(10, seed=0) != sweep(10, seed=1)
    assert [len({getattr(each, name) for each in drawn}) for name in ("dtype", "channels_last", "dynamic")] == [4, 2, 2]
    for workload in drawn:
        fn, make = workload.build(torch.device("meta"))
        args = make()
        assert bytes_of(args, fn(*args[: -1 if workload.has_backward else None])) > 4 << 20


def test_benchmark_check_tells_rounding_from_error():
    def agrees(got, exact):
        return Difference(got, exact).is_rounding

    exact = torch.randn(1000, dtype=torch.float64)
    assert agrees(exact.bfloat16(), exact)
    assert not agrees((exact * 1.03).bfloat16(), exact)
    assert not agrees(exact.bfloat16().index_fill(0, torch.tensor(5), float("nan")), exact)
    assert not agrees(torch.tensor([1, 2]), torch.tensor([1, 3]))


FACTORIES = """
import torch

def pooling():
    return lambda image: torch.nn.functional.adaptive_avg_pool2d(image, (3, 4)), {"image": torch.randn(1, 2, 20, 27)}

def bare():
    return torch.nn.ReLU()

def broken():
    return torch.nn.Linear(2, 2), torch.ones(3)
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_models", None)


def test_compare_exits_with_1_on_a_mismatch(factories, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pool_portable, "average", pool_portable.maximum)
    assert main(["compare", "my_models.py:pooling", "--json", "report.json"]) == 1
    assert "inductor_ext (mismatch)" in capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert [bool(each["mismatch"]) for each in report["contenders"]] == [False, False, True, False]


def test_compare_exits_with_0_on_a_match(factories, capsys):
    # The option leaves no kernel to build.
    assert main(["compare", "my_models:pooling", "--option", "ext.disable=pool", "--skip-families"]) == 0
    printed = capsys.readouterr().out
    assert ("mismatch" in printed, "no op of ours is in use" in printed) == (False, True)


def test_explain_runs_a_factory_with_options(factories, tmp_path, capsys):
    options = ["--option", "ext.disable=pool", "--option", "size_asserts=false"]
    assert main(["explain", "my_models.py:pooling", *options, "--json", "report.json"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["kind"], report["grad_mode"]) == (1, "explain", "no_grad")
    assert "assert_size_stride(arg0_1" not in report["graphs"][0]
    assert "stock: its family is disabled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "cause"),
    [("nonesuch=1", "option nonesuch\n"), ("max_autotune=3", "should be bool"), ("ext.disable=pools", "word 'pools'")],
)
def test_a_bad_option_is_named(factories, capsys, option, cause):
    assert main(["compare", "my_models.py:pooling", "--option", option]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("my_models.py", "name the factory as FILE.py:FACTORY"),
        ("other.py:pooling", "there is no Python file other.py"),
        ("other:pooling", "there is no module other"),
        ("my_models.py:other", "has no function other"),
        ("my_models.py:bare", "must return a model and a tuple of its arguments, not a ReLU"),
        ("my_models.py:broken", "does not run in eager: .*mat1 and mat2"),
    ],
)
def test_compare_names_what_is_wrong_with_a_factory(factories, capsys, reference, cause):
    assert main(["compare", reference]) == 2
    assert re.search(cause, capsys.readouterr().err)


def test_doctor_reports_what_compiling_gave(tmp_path, monkeypatch, capsys):
    for name in set(probes.PROBES) - {"adaptive average pool"}:
        monkeypatch.delitem(probes.PROBES, name)
    assert main(["doctor", "--json", str(tmp_path / "doctor.json")]) == 0
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert (report["tools"]["torch"], report["cells"][0]["generators"]) == (torch.__version__, ["cpp"])
    monkeypatch.setattr(pool_portable, "average", pool_portable.maximum)
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_demo_reports_both_models():
    output = python("-m", "examples.demo").stdout
    assert output.count("inductor_ext") == 2
    assert "Pyramid pooling head" in output
    assert "Transformer" in output
    assert ("ms per call" in output) == torch.cuda.is_available() != ("nothing was timed" in output)
