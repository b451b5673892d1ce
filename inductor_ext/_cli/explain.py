"""Compiles a model, and tells what became of each op and why."""

import argparse

from inductor_ext._cli.factory import add_model_arguments, report_on_model
from inductor_ext._reports.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    report_on_model(explain, args)
    return 0
