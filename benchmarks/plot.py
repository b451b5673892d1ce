"""Draws each contender's time as a multiple of the copy's."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from inductor_ext.benchmarks.measure import CONTENDERS, Result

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
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "inductor-ext"}):
        figure.savefig(path, dpi=130, facecolor="white")
