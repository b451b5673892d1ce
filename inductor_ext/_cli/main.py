"""Checks, measures and inspects the inductor_ext backend of torch.compile."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

from inductor_ext._cli.usage import UsageError
from inductor_ext._core.errors import SettingsError, TargetError

_COMMANDS = {
    "run": ("_cli.run", "run a Python program unedited, with our lowerings in place of stock Inductor's"),
    "explain": ("_cli.explain", "tell what becomes of each op of your model, and why"),
    "compare": ("_cli.compare", "check and time your model beside eager and stock Inductor"),
    "bench": ("_cli.bench", "time our kernels beside eager, stock and a plain copy"),
    "trace": ("_cli.trace", "add up a torch.profiler trace by op, and mark the ops that we would take"),
    "doctor": ("_cli.doctor", "list versions and toolchains, and compile each op for each device"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="inductor-ext", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('inductor-ext')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv[:1]:  # Importing torch takes seconds, and ``--help`` should not wait for that.
            module = importlib.import_module(f"inductor_ext.{module_name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run, prog=command.prog)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (UsageError, SettingsError, TargetError) as error:
        print(f"{args.prog}: {error}", file=sys.stderr)
        return 2
