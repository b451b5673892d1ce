"""The arguments and the loading of a user's model, which ``explain`` and ``compare`` share."""

import argparse
import ast
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._dynamo.exc import TorchDynamoException

from inductor_ext._cli.usage import UsageError, output_file
from inductor_ext._compile.driver import read_options
from inductor_ext._core.errors import SettingsError, TargetError
from inductor_ext._core.settings import OPTION_PREFIX
from inductor_ext._reports.report import Report, console

AnyReport = TypeVar("AnyReport", bound=Report)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory", metavar="FILE.py:FACTORY", help="or MODULE:FACTORY; a function that returns (model, arguments)"
    )
    parser.add_argument("--backward", action="store_true", help="also compute the gradients")
    parser.add_argument("--dynamic", action="store_true", default=None, help="compile with symbolic sizes")
    parser.add_argument("--mode", choices=list(torch._inductor.list_mode_options()), help="torch.compile's mode")
    parser.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="one of torch.compile's options, such as ext.disable=pool or max_autotune=True; may be repeated",
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the report")


def report_on_model(make_report: Callable[..., AnyReport], args: argparse.Namespace) -> AnyReport:
    """Builds the user's model, and makes, saves and prints a report on it. Only ``--backward`` enables gradients."""
    options = dict(args.option)
    try:
        read_options(args.mode, options)
    except RuntimeError as error:  # Stock's message goes on to list hundreds of options.
        raise UsageError(f"bad --option: {str(error).partition(', known options')[0]}") from None
    try:
        fn, inputs, keywords = _made_by(args.factory)
        with torch.set_grad_enabled(args.backward):
            settings = {"backward": args.backward, "dynamic": args.dynamic, "mode": args.mode, "options": options}
            report = make_report(fn, *inputs, kwargs=keywords, **settings)
    except (UsageError, SettingsError, TargetError):
        raise
    except Exception as error:  # The user's code may raise anything, and status 1 has to mean a mismatch.
        traceback.print_exc()
        failure = "does not compile" if isinstance(error, TorchDynamoException) else "does not run in eager"
        first_paragraph = str(error).partition("\n\n")[0]
        raise UsageError(f"{args.factory} {failure}: {first_paragraph}") from None
    if args.json:
        report.save(args.json)
    console().print(report)
    return report


def _option(text: str) -> tuple[str, Any]:
    """Reads the value of one of Inductor's options as a Python literal, or else as a string."""
    name, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"needs the form NAME=VALUE, not {text}")
    if name.startswith(OPTION_PREFIX):
        return name, value
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def _made_by(reference: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Returns the model that the factory makes, with its positional and its keyword inputs."""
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
        return fn, (), dict(inputs)
    return fn, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}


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
