"""Checks and times a model in eager, under stock Inductor and under inductor_ext. Exits with 1 on a mismatch."""

import argparse
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from inductor_ext._cli.usage import UsageError, output_file
from inductor_ext._core.errors import SettingsError, SyclError
from inductor_ext._reports.compare import compare
from inductor_ext._reports.report import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory", metavar="FILE.py:FACTORY", help="or MODULE:FACTORY; a function that returns (model, arguments)"
    )
    parser.add_argument("--backward", action="store_true", help="also compute and check the gradients")
    parser.add_argument("--tolerance", type=_tolerance, metavar="X", help="the largest relative error that passes")
    parser.add_argument("--dynamic", action="store_true", default=None, help="compile with symbolic sizes")
    parser.add_argument("--mode", choices=list(torch._inductor.list_mode_options()), help="torch.compile's mode")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the report")


def _tolerance(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"must be zero or more, not {text}")
    return value


def run(args: argparse.Namespace) -> int:
    try:
        fn, inputs = _made_by(args.factory)
        with torch.set_grad_enabled(args.backward):
            settings = {"tolerance": args.tolerance, "dynamic": args.dynamic, "mode": args.mode}
            report = compare(fn, *inputs, backward=args.backward, **settings)
    except (UsageError, SettingsError, SyclError):
        raise
    except Exception as error:  # The user's code may raise anything, and status 1 has to mean a mismatch.
        traceback.print_exc()
        raise UsageError(f"{args.factory} does not run in eager: {error}") from None
    if args.json:
        report.save(args.json)
    console().print(report)
    return 0 if report.matches else 1


def _made_by(reference: str) -> tuple[Any, tuple[Any, ...]]:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise UsageError(f"name the factory as FILE.py:FACTORY or MODULE:FACTORY, not {reference}")
    factory = getattr(_file(Path(place)) if place.endswith(".py") or os.sep in place else _module(place), name, None)
    if not callable(factory):
        raise UsageError(f"{place} has no function {name}")
    made = factory()
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and callable(made[0])):
        raise UsageError(f"{name}() must return a model and a tuple of its arguments, not a {type(made).__name__}")
    fn, inputs = made
    if hasattr(inputs, "keys"):  # A tokenizer returns such a mapping.
        keywords = list(inputs.keys())
        return (lambda *values: fn(**dict(zip(keywords, values)))), tuple(inputs[key] for key in keywords)
    return fn, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)


def _file(path: Path) -> ModuleType:
    """Imports a file with its folder on the import path, as for a script. Dynamo looks for it in ``sys.modules``."""
    name = "_inductor_ext_factory"
    spec = importlib.util.spec_from_file_location(name, path.resolve()) if path.is_file() else None
    if not spec or not spec.loader:
        raise UsageError(f"there is no Python file {path}")
    sys.path[:0] = [str(path.resolve().parent), os.getcwd()]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name}") from None
