"""Writes the tables of the documentation from the files in ``benchmarks/results``. In a clone, run ``make tables``.

A page marks each table with a line ``<!-- table: KIND FILE -->``, in which ``KIND`` is a key of ``TABLES``. The table
follows that line.
"""

import csv
import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from inductor_ext.benchmarks import workloads
from inductor_ext.benchmarks.measure import CONTENDERS, Result
from inductor_ext.benchmarks.models import table as model_table
from inductor_ext.benchmarks.models.measure import ModelResult

RESULTS = Path(__file__).resolve().parent / "results"
ROOT = RESULTS.parents[1]
PAGES = (ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("performance", "checks", "vulkan")))

_MARKED_TABLE = re.compile(r"^(<!-- table: (\w+) (\S+) -->\n)(?:\|.*\n)*", re.MULTILINE)
_GROUPS = {
    workloads.POOL: "Adaptive pools",
    workloads.BACKWARD: "Their gradients",
    workloads.FIXED_POOL: "Fixed-window pools",
    workloads.RESIZE: "Resizes",
    workloads.SOFTMAX: "Safe softmax",
    workloads.PLAIN_SOFTMAX: "Softmax, log-softmax and their gradients",
    workloads.ODD_SOFTMAX: "Softmax of odd rows, or along a middle axis",
    workloads.LOSS: "Cross entropy",
    workloads.OTHER_LOSS: "Cross entropy with probabilities, or after a resize",
    workloads.CONV: "Depthwise conv1d and audio stems",
    workloads.DENSE: "Dense conv1d",
    workloads.TRAINING: "Depthwise conv1d, forward and backward",
    workloads.DEPTHWISE: "Depthwise conv2d and conv3d",
    workloads.FUSED_DEPTHWISE: "A depthwise conv2d between norms and activations",
    workloads.ASSERT: "An assert beside an activation",
    workloads.INDEX: "Checked indices and ranges",
}
_FAMILIES = {
    "h100_attention.json": "Attention with biases, masks, caps and sinks",
    "h100_rows.json": "Softmax and cross entropy",
    "h100_windows.json": "Fixed-window pools and resizes",
    "h100_depthwise.json": "Depthwise conv2d and conv3d",
    "h100.json": "Adaptive pools, safe softmax, conv1d and asserts",
}
_FARTHEST_SHOWN = 6
# A workload is listed as a loss if it is this many times as slow as the better rival. A CPU's times are noisier.
_LOSS_ON_GPU, _LOSS_ON_CPU = 1.02, 1.1

Rows = Iterator[Sequence[object]]


def load(file: str) -> list[Result]:
    return [Result(**each) for each in json.loads((RESULTS / file).read_text())["results"]]


def load_models(file: str) -> list[ModelResult]:
    return list(map(ModelResult.from_json, json.loads((RESULTS / file).read_text())["models"]))


def _groups(results: Sequence[Result]) -> Iterator[tuple[str, Sequence[Result]]]:
    groups = {title: [each for each in results if each.group == group] for group, title in _GROUPS.items()}
    groups["Those with symbolic sizes"] = [each for each in results if " dynamic " in each.name]
    return ((title, members) for title, members in {**groups, "All": results}.items() if members)


def _mean_ratio(results: Sequence[Result], contender: str, base: str) -> str:
    return (
        f"{statistics.geometric_mean(each.microseconds[contender] / each.microseconds[base] for each in results):.2f}"
    )


def _name(result: Result) -> str:
    return f"`{result.name.partition(' #')[0]}`"


def _over_copy(file: str) -> Rows:
    yield "Time ÷ copy, geometric mean", "Workloads", "Eager", "Stock", "Ours"
    for title, members in _groups(load(file)):
        yield title, len(members), *(_mean_ratio(members, contender, "copy") for contender in CONTENDERS)


def _families(files: str) -> Rows:
    """Sums up each file in one row. Attention's floor is SDPA, and that of every other workload is the copy."""
    yield "Time ÷ floor", "Workloads", "Eager", "Stock", "Ours"
    for file in files.split(","):
        results = load(file)
        floor = "sdpa" if "sdpa" in results[0].microseconds else "copy"
        yield _FAMILIES[file], len(results), *(_mean_ratio(results, each, floor) for each in CONTENDERS)


def _over_rivals(file: str) -> Rows:
    yield "Our time, geometric mean", "Workloads", "÷ eager", "÷ stock"
    for title, members in _groups(load(file)):
        yield title, len(members), *(_mean_ratio(members, "ours", rival) for rival in ("eager", "stock"))


def _times(file: str) -> Rows:
    yield "µs per call", "Copy", "Eager", "Stock", "Ours", "Ours ÷ copy", "Scratch"
    for each in load(file):
        times = [each.shown(name, "†") for name in each.microseconds]
        share = (each.scratch_bytes or 0) / each.bytes
        yield _name(each), *times, f"{each.over_copy('ours'):.2f}", f"{share:.1%}" if share >= 0.001 else ""


def _times_and_peaks(file: str) -> Rows:
    yield "µs per call", "Copy", "Eager", "Stock", "Ours", "Ours ÷ copy", "Peak MB, stock → ours"
    for each in load(file):
        peaks = " → ".join(f"{each.peak_bytes[name] / 1e6:.1f}" for name in ("stock", "ours"))
        yield (
            _name(each),
            *(each.shown(name, "†") for name in each.microseconds),
            f"{each.over_copy('ours'):.2f}",
            peaks,
        )


def _attention(file: str) -> Rows:
    names, results = ("sdpa", "flex", *CONTENDERS), load(file)
    yield "µs per call", "SDPA", "Flex", "Eager", "Stock", "Ours", "Ours ÷ SDPA"
    for each in results:
        yield _name(each), *(each.shown(name, "†") for name in names), _mean_ratio([each], "ours", "sdpa")
    yield "Time ÷ SDPA, geometric mean", *(_mean_ratio(results, name, "sdpa") for name in names), ""


def _farthest(file: str) -> Rows:
    yield "Farthest from the copy", "Ours ÷ copy", "Ours ÷ the better of eager and stock"
    for each in sorted(load(file), key=lambda each: -each.over_copy("ours"))[:_FARTHEST_SHOWN]:
        yield _name(each), f"{each.over_copy('ours'):.2f}", f"{each.over_best_rival:.2f}"


def _losses(files: str) -> Rows:
    yield "Slower than a rival", "Rival", "Ours ÷ that rival"
    results = [each for file in files.split(",") for each in load(file)]
    for each in sorted(results, key=lambda each: -each.over_best_rival):
        if each.over_best_rival > (_LOSS_ON_CPU if each.scratch_bytes is None else _LOSS_ON_GPU):
            yield _name(each), min("eager", "stock", key=each.microseconds.__getitem__), f"{each.over_best_rival:.2f}"


def _shaders(files: str) -> Rows:
    """The first file holds the fixed workloads, and the second the random ones."""
    yield "Time ÷ shader copy, geometric mean", "Workloads", "float32", "float16"
    titles = {workloads.CONV: "Depthwise conv1d", workloads.POOL: "Adaptive pools", workloads.SOFTMAX: "Safe softmax"}
    for file, kind in zip(files.split(","), ("", ", random shapes")):
        rows = list(csv.DictReader((RESULTS / file).read_text(encoding="utf-8").splitlines()))
        for group, title in titles.items():
            ratios = [
                [
                    float(row["ours µs"]) / float(row["copy µs"])
                    for row in rows
                    if (row["group"], row["type"]) == (group, dtype)
                ]
                for dtype in ("float32", "float16")
            ]
            yield title + kind, len(ratios[0]), *(f"{statistics.geometric_mean(each):.2f}" for each in ratios)


def _as_it_is(file: str) -> Rows:
    return csv.reader((RESULTS / file).read_text(encoding="utf-8").splitlines())


TABLES: dict[str, Callable[[str], Rows]] = {
    "over_copy": _over_copy,
    "families": _families,
    "over_rivals": _over_rivals,
    "times": _times,
    "times_and_peaks": _times_and_peaks,
    "attention": _attention,
    "farthest": _farthest,
    "losses": _losses,
    "shaders": _shaders,
    "models": lambda file: model_table.rows(load_models(file)),
    "csv": _as_it_is,
}


def with_tables(page: str) -> str:
    """Returns the text of a page with each marked table written anew."""

    def written(match: re.Match[str]) -> str:
        head, *body = ([str(cell) for cell in row] for row in TABLES[match[2]](match[3]))
        lines = [f"| {' | '.join(row)} |\n" for row in (head, *body)]
        return "".join([match[1], lines[0], f"|---|{'--:|' * (len(head) - 1)}\n", *lines[1:]])

    return _MARKED_TABLE.sub(written, page)


def _title(file: str) -> str:
    return "{device}, torch {torch}".format_map(json.loads((RESULTS / file).read_text()))


def main() -> None:
    from inductor_ext.benchmarks.plot import plot, plot_models  # Only the charts need matplotlib.

    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    plot(load("h100.json"), _title("h100.json"), ROOT / "docs" / "h100.svg")
    plot_models(load_models("h100_models.json"), _title("h100_models.json"), ROOT / "docs" / "h100_models.svg")


if __name__ == "__main__":
    main()
