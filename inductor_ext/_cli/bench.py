"""Times our kernels beside eager, stock Inductor and a plain copy, or whole models beside stock."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import statistics
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from inductor_ext._cli.usage import UsageError, output_file
from inductor_ext.benchmarks.measure import CONTENDERS, FUSED_RIVALS, Result, measure
from inductor_ext.benchmarks.models import table as model_table
from inductor_ext.benchmarks.models.library import MODELS, Model
from inductor_ext.benchmarks.models.measure import measure as measure_models
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import WORKLOADS, Workload

REPORT_VERSION = 1
_CPU_ELEMENTS = 4_000_000
_TITLE = "{device}, torch {torch}"

Setting = dict[str, str | bool]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="run those whose names start so")
    parser.add_argument("--models", action="store_true", help="run whole models in place of the workloads")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="compile N of the models at a time")
    parser.add_argument(
        "--device", choices=["cuda", "xpu", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic input sizes")
    parser.add_argument(
        "--target",
        choices=["auto", "sycl"],
        default=os.environ.get("INDUCTOR_EXT_TARGET", "").strip().lower() or "auto",
        help="our code generator",
    )
    parser.add_argument("--sweep", type=int, metavar="N", help="run N random workloads in place of the fixed ones")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--scale", type=int, default=1, metavar="N", help="multiply each batch by N")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the results, after each one")
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="also draw them: .png, .svg")


def run(args: argparse.Namespace) -> int:
    for flag, count in (("--scale", args.scale), ("--sweep", args.sweep), ("--jobs", args.jobs)):
        if count is not None and count < 1:
            raise UsageError(f"{flag} must be 1 or more, not {count}")
    of_workloads = {"--dynamic": args.dynamic, "--sweep": args.sweep, "--scale": args.scale > 1}
    of_workloads["--target"] = args.target != "auto"
    if args.models and (unused := [flag for flag, is_given in of_workloads.items() if is_given]):
        raise UsageError(f"{unused[0]} does not apply to --models")
    if args.jobs > 1 and not args.models:
        raise UsageError("--jobs applies only to --models")
    offered = MODELS if args.models else sweep(args.sweep, args.seed) if args.sweep else WORKLOADS
    for prefix in args.prefixes:
        if not any(each.name.startswith(prefix) for each in offered):
            kind, names = "model" if args.models else "workload", ", ".join(each.name for each in offered)
            raise UsageError(f"no {kind} starts with {prefix!r}; they are {names}")
    device = torch.device(args.device)
    if not torch.get_device_module(device).is_available():
        raise UsageError(f"torch sees no {device} device")
    if args.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise UsageError("--plot needs matplotlib, which the bench extra installs")
        if args.plot.suffix[1:].lower() not in (formats := _plots().formats()):
            raise UsageError(f"--plot needs a file that ends in one of {', '.join(formats)}, not {args.plot}")
    chosen: list[Any] = [each for each in offered if each.name.startswith(tuple(args.prefixes or [""]))]
    setting = _setting(device, args.dynamic) | {"target": args.target}
    return (_run_models if args.models else _run_workloads)(args, chosen, device, setting)


def _run_workloads(args: argparse.Namespace, chosen: Sequence[Workload], device: torch.device, setting: Setting) -> int:
    results = []
    for workload in track(chosen, description="Measuring", console=Console(stderr=True)):
        sized = workload.shrunk(_CPU_ELEMENTS) if device.type == "cpu" else workload
        sized = dataclasses.replace(sized, shape=(sized.shape[0] * args.scale, *sized.shape[1:]))
        results.append(measure(sized, device, args.dynamic, args.target))
        _save(args.json, setting, results=results)
    _print(setting, _times(results), _means(results))
    if args.plot:
        _plots().plot(results, _TITLE.format_map(setting), args.plot)
    return int(any("ours" in result.wrong for result in results))


def _run_models(args: argparse.Namespace, chosen: Sequence[Model], device: torch.device, setting: Setting) -> int:
    if missing := sorted({each.library for each in chosen if not importlib.util.find_spec(each.library)}):
        raise UsageError(f"these models need libraries that are not installed; run pip install {' '.join(missing)}")
    batches = (chosen[start : start + args.jobs] for start in range(0, len(chosen), args.jobs))
    measured = (result for batch in batches for result in measure_models(batch, device))
    results = []
    for result in track(measured, description="Measuring", total=len(chosen), console=Console(stderr=True)):
        results.append(result)
        _save(args.json, setting, results=[], models=results)
    heading, *rows = model_table.rows(results)
    table = _table(*heading)
    for row in rows:
        table.add_row(*row)
    _print(setting, table)
    if args.plot:
        _plots().plot_models(results, _TITLE.format_map(setting), args.plot)
    return int(any(result.ours.is_wrong for result in results))


def _plots() -> ModuleType:
    """Imports the module that draws, which needs matplotlib."""
    return importlib.import_module("inductor_ext.benchmarks.plot")


def _save(path: Path | None, setting: Setting, **lists: Sequence[Any]) -> None:
    if path:
        saved = {name: list(map(dataclasses.asdict, results)) for name, results in lists.items()}
        path.write_text(json.dumps({"version": REPORT_VERSION, **setting, **saved}, indent=1) + "\n")


def _print(setting: Setting, *tables: Table) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)
    console.print(", ".join(f"{name}: {value}" for name, value in setting.items()), markup=False)
    console.print(*tables)


def _setting(device: torch.device, dynamic: bool) -> Setting:
    on_cpu = device.type == "cpu"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "device": cpu if on_cpu else torch.get_device_module(device).get_device_name(),
        "torch": torch.__version__,
        "inductor_ext": metadata.version("inductor-ext"),
        "dynamic": dynamic,
    }


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.MARKDOWN)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _times(results: Sequence[Result]) -> Table:
    names = [
        "copy",
        *CONTENDERS,
        *(name for name in FUSED_RIVALS if any(name in each.microseconds for each in results)),
    ]
    table = _table("µs per call", *names, "ours ÷ copy", "ours ÷ best rival", "scratch")
    for result in results:
        times = [result.shown(name, " (wrong)") for name in names]
        scratch = "" if result.scratch_bytes is None else f"{result.scratch_bytes / result.bytes:.1%}"
        style = "red" if result.over_best_rival > 1.05 or "ours" in result.wrong else None
        table.add_row(
            result.name,
            *times,
            f"{result.over_copy('ours'):.2f}",
            f"{result.over_best_rival:.2f}",
            scratch,
            style=style,
        )
    return table


def _means(results: Sequence[Result]) -> Table:
    table = _table("time ÷ copy, geometric mean", "workloads", *CONTENDERS)
    groups = {result.group: [each for each in results if each.group == result.group] for result in results}
    for group, members in (groups | ({"all": list(results)} if len(groups) > 1 else {})).items():
        means = [statistics.geometric_mean(result.over_copy(name) for result in members) for name in CONTENDERS]
        table.add_row(group, str(len(members)), *(f"{mean:.2f}" for mean in means))
    return table
