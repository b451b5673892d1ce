"""Checks and times a model in eager, under stock Inductor and under inductor_ext. Exits with 1 on a mismatch."""

import argparse
import functools

from inductor_ext._cli.factory import add_model_arguments, report_on_model
from inductor_ext._reports.compare import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tolerance", type=_tolerance, metavar="X", help="the largest relative error that passes")
    parser.add_argument("--skip-families", action="store_true", help="do not compile again with each family off")


def _tolerance(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"must be zero or more, not {text}")
    return value


def run(args: argparse.Namespace) -> int:
    make_report = functools.partial(compare, tolerance=args.tolerance, skip_families=args.skip_families)
    return 0 if report_on_model(make_report, args).matches else 1
