"""Draws the benchmark's results: each workload against the copy, or each model against stock."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from inductor_ext.benchmarks.measure import CONTENDERS, Result
from inductor_ext.benchmarks.models.measure import ModelResult

_LOOKS = {"eager": ("x", "#888888"), "stock": ("s", "#e69f00"), "ours": ("o", "#0072b2")}


def formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes())


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.6 + 0.2 * len(results)), layout="constrained")
    axes, names = figure.subplots(), [result.name for result in results]
    axes.axvline(1, color="black", linewidth=1, label="copy")
    for contender in CONTENDERS:
        marker, color = _LOOKS[contender]
        axes.scatter([each.over_copy(contender) for each in results], names, 22, color, marker=marker, label=contender)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="time ÷ time of a copy of the same bytes", ylim=(len(names) - 0.5, -0.5), axisbelow=True)
    axes.set_title(title, parse_math=False)
    axes.tick_params("y", labelsize=8)
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def plot_models(results: Sequence[ModelResult], title: str, path: Path) -> None:
    ranked = sorted(results, key=lambda each: each.speedup)
    figure = Figure(figsize=(8, 1.4 + 0.25 * len(results)), layout="constrained")
    axes, names = figure.subplots(), [each.title for each in ranked]
    if ranked[0].ours.device_seconds is not None:
        bars = axes.barh(names, [each.speedup for each in ranked], color=_LOOKS["ours"][1], label="device time")
        axes.bar_label(bars, fmt="%.2f", padding=6)
    by_the_clock = [1 / each.over_stock("wall_seconds") for each in ranked]
    axes.scatter(by_the_clock, names, 18, _LOOKS["stock"][1], marker="D", label="wall clock", zorder=3)
    axes.axvline(1, color="black", linewidth=1, label="stock")
    axes.set(xlabel="times as fast as stock Inductor", xmargin=0.1, ylim=(-0.6, len(names) - 0.4))
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "inductor-ext"}):
        figure.savefig(path, dpi=130, facecolor="white")
