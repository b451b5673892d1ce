"""Runs a Python program unedited, and gives our lowerings to each torch.compile in it that asks for Inductor."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from inductor_ext._cli.usage import UsageError

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT.py | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="ARGS", help="the program and its arguments")


def run(args: argparse.Namespace) -> NoReturn:
    """Replaces this process with Python, so that the program's arguments, signals and exit status are its own."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise UsageError("name a script, or a module after -m")
    if not args.is_module and not os.path.exists(program[0]):
        raise UsageError(f"there is no script {program[0]}. For an installed program, name its module after -m")
    # Torchrun starts us with -u, so that the output of the ranks appears at once.
    flags = ["-u"] * getattr(sys.stdout, "write_through", False) + ["-m"] * args.is_module
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *flags, *program], {**os.environ, "PYTHONPATH": path})
