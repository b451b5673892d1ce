"""The benchmark and the demo, run as their users run them."""

import json

import torch

from inductor_ext.benchmarks.measure import agrees
from tests.harness import python


def test_benchmark_checks_times_and_saves(tmp_path):
    done = python("-m", "benchmarks", "avg_small_odd", "--device", "cpu", "--json", tmp_path / "times.json")
    report = json.loads((tmp_path / "times.json").read_text())
    (result,) = report["results"]
    assert report["version"] == 1
    assert (result["name"], list(result["microseconds"])) == ("avg_small_odd", ["copy", "eager", "stock", "ours"])
    assert "ours" not in result["wrong"]
    assert "avg_small_odd" in done.stdout


def test_benchmark_names_an_unknown_workload():
    done = python("-m", "benchmarks", "nonesuch", check=False)
    assert done.returncode == 2
    assert "no workload starts with 'nonesuch'" in done.stderr


def test_benchmark_check_tells_rounding_from_error():
    exact = torch.randn(1000, dtype=torch.float64)
    assert agrees(exact.bfloat16(), exact)
    assert not agrees((exact * 1.03).bfloat16(), exact)
    assert not agrees(exact.bfloat16().index_fill(0, torch.tensor(5), float("nan")), exact)
    assert not agrees(torch.tensor([1, 2]), torch.tensor([1, 3]))


def test_demo_reports_both_models():
    output = python("-m", "examples.demo").stdout
    assert output.count("inductor_ext") == 2
    assert "Pyramid pooling head" in output
    assert "Transformer" in output
