"""Lists versions, toolchains and devices, then compiles and checks each op on each device. Exits with 1 on a fault."""

import argparse

from rich.console import Console
from rich.progress import track

from inductor_ext._cli.usage import output_file
from inductor_ext._reports import doctor
from inductor_ext._reports.probes import PROBES, try_out
from inductor_ext._reports.report import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also save the report")


def run(args: argparse.Namespace) -> int:
    tools, targets = doctor.survey()
    work = [(name, device, target) for device, target in targets for name in PROBES]
    errors = Console(stderr=True)
    progress = track(work, "Compiling", console=errors, transient=True, disable=not errors.is_terminal)
    report = doctor.Diagnosis(
        tools, [try_out(name, device, {"ext.target": target}) for name, device, target in progress]
    )
    if args.json:
        report.save(args.json)
    console().print(report)
    return int(any(cell.fault for cell in report.cells))
