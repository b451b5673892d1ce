"""Gives time, FLOPs, bytes and rates by op from a torch.profiler trace, and marks the ops that we would take."""

import argparse
import io
from pathlib import Path
from typing import cast

from rich.console import Console
from rich.progress import wrap_file

from inductor_ext._cli.usage import UsageError, output_file
from inductor_ext._reports.report import console
from inductor_ext._reports.trace import summarise
from inductor_ext._trace.file import TraceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="what export_chrome_trace wrote, plain or gzipped")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the report")


def run(args: argparse.Namespace) -> int:
    errors = Console(stderr=True)
    try:
        if args.json and args.json.exists() and args.json.samefile(args.file):
            raise UsageError(f"--json would overwrite the trace {args.file}")
        with args.file.open("rb") as file:
            size = args.file.stat().st_size
            is_shown = errors.is_terminal and size > 0
            with wrap_file(file, size, console=errors, transient=True, disable=not is_shown) as tracked:
                report = summarise(io.BufferedReader(cast(io.RawIOBase, tracked)))
    except OSError as error:
        raise UsageError(f"cannot read {args.file}: {error.strerror}") from None
    except TraceError as error:
        raise UsageError(f"cannot read {args.file}: {error}") from None
    if args.json:
        report.save(args.json)
    console().print(report)
    return 0
