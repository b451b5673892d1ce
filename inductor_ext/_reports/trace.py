"""``trace``'s report: the time, FLOPs and bytes of each op in a profiler trace."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from inductor_ext._reports.report import Report, number, plain, table
from inductor_ext._trace.file import events
from inductor_ext._trace.totals import Totals, add_up

_LONGEST_NAME = 70  # The names of C++ kernels run to thousands of characters.


@dataclass(frozen=True)
class TracedOp:
    name: str
    calls: int
    host_seconds: float
    device_seconds: float
    flops: int | None  # It is None if the op computes but has no formula.
    bytes: int | None  # It is None if the size of the results is not known.
    flops_per_second: float | None
    bytes_per_second: float | None


@dataclass(frozen=True, repr=False)
class TraceSummary(Report):
    kind = "trace"

    ops: list[TracedOp]  # The slowest op comes first.
    flops: int
    uncounted: list[str]

    def _parts(self) -> Iterator[RenderableType]:
        on_device = any(op.device_seconds for op in self.ops)
        headings = ["op", "calls", "host ms", *["device ms"] * on_device, "FLOPs", "MB", "GFLOP/s", "GB/s"]
        rows = [
            [
                op.name if len(op.name) <= _LONGEST_NAME else op.name[: _LONGEST_NAME - 3] + "...",
                f"{op.calls:,}",
                number(op.host_seconds, 1e-3),
                *[number(op.device_seconds, 1e-3)] * on_device,
                "uncounted" if op.flops is None else f"{op.flops:,}",
                number(op.bytes, 1e6),
                number(op.flops_per_second, 1e9),
                number(op.bytes_per_second, 1e9),
            ]
            for op in self.ops
        ]
        yield table(headings, rows)
        times = [op.device_seconds if on_device else op.host_seconds for op in self.ops]
        share = sum(time for time, op in zip(times, self.ops) if op.flops is None) / (sum(times) or 1)
        where = "device" if on_device else "host"
        yield plain(f"\n{self.flops:,} FLOPs counted. Uncounted ops take {share:.0%} of the {where} time.")


def summarise(file: io.BufferedReader) -> TraceSummary:
    ops = [_traced(name, totals) for (name, _), totals in add_up(events(file)).items()]
    ops.sort(key=lambda op: (-op.device_seconds, -op.host_seconds, op.name))
    return TraceSummary(ops, sum(op.flops or 0 for op in ops), [op.name for op in ops if op.flops is None])


def _traced(name: str, totals: Totals) -> TracedOp:
    host, device = totals.host_nanoseconds / 1e9, totals.device_nanoseconds / 1e9
    rates = [
        amount / (device or host) if amount and (device or host) else None for amount in (totals.flops, totals.bytes)
    ]
    return TracedOp(name, totals.calls, host, device, totals.flops, totals.bytes, *rates)
