"""``trace``'s report: the time, FLOPs and bytes of each op in a profiler trace, and the ops that we would take."""

import collections
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import RenderableType

from inductor_ext._reports.report import Report, number, one_line, plain, table
from inductor_ext._trace.file import events
from inductor_ext._trace.totals import Key, Totals, add_up

_LONGEST_NAME = 70  # The names of C++ kernels run to thousands of characters.
_SHORTEST_NAME = 24
_MOST_ROWS = 20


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
    family: str | None = None  # This family of ours would take the op.


@dataclass(frozen=True, repr=False)
class TraceSummary(Report):
    kind = "trace"

    ops: list[TracedOp]  # The slowest op comes first.
    flops: int
    uncounted: list[str]
    shares: dict[str, float]  # It gives each family's share of the device time, or of the host time if there is none.
    has_shapes: bool
    processes: int
    unread: dict[str, int]  # It counts the events that are in no row, by their category.

    def _parts(self, width: int) -> Iterator[RenderableType]:
        yield self._table(width)
        yield plain("\n" + "\n".join(self._remarks()))

    def _table(self, width: int) -> RenderableType:
        on_device, shown = _is_on_device(self.ops), self.ops[:_MOST_ROWS]
        # A column is left out if it is empty. On a narrow screen, the least important ones are left out too.
        columns = {
            "family": [op.family or "" for op in shown],
            "calls": [f"{op.calls:,}" for op in shown],
            "host ms": [number(op.host_seconds, 1e-3) for op in shown],
            "device ms": [number(op.device_seconds, 1e-3) for op in shown] * on_device,
            "FLOPs": [_count(op.flops) for op in shown] * self.has_shapes,
            "MB": [number(op.bytes, 1e6) for op in shown] * self.has_shapes,
            "GFLOP/s": [number(op.flops_per_second, 1e9) for op in shown] * self.has_shapes,
            "GB/s": [number(op.bytes_per_second, 1e9) for op in shown] * self.has_shapes,
        }
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}

        def room_for_names() -> int:
            return width - sum(max(map(len, [heading, *cells])) + 2 for heading, cells in columns.items())

        for heading in ("MB", *["host ms"] * on_device, "GB/s"):
            if room_for_names() < _SHORTEST_NAME:
                columns.pop(heading, None)
        names = [one_line(op.name, min(max(room_for_names(), _SHORTEST_NAME), _LONGEST_NAME)) for op in shown]
        return table(["op", *columns], zip(names, *columns.values()), text_columns=1 + ("family" in columns))

    def _remarks(self) -> Iterator[str]:
        time = "device time" if _is_on_device(self.ops) else "host time"
        shares = _shares(self.ops)
        if rest := shares[_MOST_ROWS:]:
            yield f"{len(rest):,} more rows take {sum(rest):.0%} of the {time}. --json saves them all."
        if self.processes > 1:
            yield f"The rows add up {self.processes} processes."
        for category, count in self.unread.items():
            yield (
                f"{count:,} events of the unknown category {one_line(category, _LONGEST_NAME)} were not read."
                " If a device ran them, its time is missing, so no rate is based on host time."
            )
        if self.has_shapes:
            uncounted = sum(share for share, op in zip(shares, self.ops) if op.flops is None)
            yield f"{self.flops:,} FLOPs counted. Uncounted ops take {uncounted:.0%} of the {time}."
        else:
            yield (
                "The trace has no shapes, so it gives no FLOPs, and a depthwise convolution may go unmarked."
                " For those, record it with record_shapes=True."
            )
        families = ", ".join(f"{family} {share:.1%}" for family, share in self.shares.items())
        if families:
            yield f"inductor-ext would take ops with {sum(self.shares.values()):.1%} of the {time}: {families}."
        else:
            yield "inductor-ext would take none of these ops."


def summarise(file: io.BufferedReader) -> TraceSummary:
    rows, survey, has_unlinked_kernels = add_up(events(file))
    # An op that seems to have no kernels may only have launched them, and its host time would then give a false rate.
    trusts_host_time = not has_unlinked_kernels and not survey.unread
    ops = [_traced(key, totals, trusts_host_time) for key, totals in rows.items()]
    ops.sort(key=lambda op: (-op.device_seconds, -op.host_seconds, op.name))
    shares: dict[str, float] = collections.defaultdict(float)
    for op, share in zip(ops, _shares(ops)):
        if op.family:
            shares[op.family] += share
    return TraceSummary(
        ops,
        sum(op.flops or 0 for op in ops),
        list(dict.fromkeys(op.name for op in ops if op.flops is None)),
        dict(sorted(shares.items(), key=lambda item: -item[1])),
        survey.has_shapes,
        len(set(survey.processes)),
        dict(survey.unread),
    )


def _traced(key: Key, totals: Totals, trusts_host_time: bool) -> TracedOp:
    host, device = totals.host_nanoseconds / 1e9, totals.device_nanoseconds / 1e9
    seconds = device or host * trusts_host_time
    flop_rate, byte_rate = (amount / seconds if amount and seconds else None for amount in (totals.flops, totals.bytes))
    return TracedOp(key.name, totals.calls, host, device, totals.flops, totals.bytes, flop_rate, byte_rate, key.family)


def _is_on_device(ops: Sequence[TracedOp]) -> bool:
    return any(op.device_seconds for op in ops)


def _shares(ops: Sequence[TracedOp]) -> list[float]:
    """Returns each op's share of the device time, or of the host time if no device ran."""
    times = [op.device_seconds for op in ops] if _is_on_device(ops) else [op.host_seconds for op in ops]
    total = sum(times) or 1
    return [time / total for time in times]


def _count(flops: int | None) -> str:
    if flops is None:
        return "uncounted"
    unit, suffix = next((each for each in ((1e12, "T"), (1e9, "G"), (1e6, "M")) if flops >= each[0]), (1, ""))
    return number(flops, unit) + suffix
