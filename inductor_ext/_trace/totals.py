"""Adds up a trace by op, so that each moment and each FLOP is in exactly one row.

Events come in any order and may not fit in memory, so they pass through a temporary database, which sorts on disk.
"""

import collections
import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from inductor_ext._flops import ops
from inductor_ext._trace.costs import cost_of
from inductor_ext._trace.file import TraceError

OVERHEAD = "(dispatch and autograd)"

_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_SCAFFOLDING = re.compile(
    r"autograd::engine|torch::autograd::|\w+Backward\d+$|TorchDynamo Cache Lookup|Pregraph bytecode"
)
_TABLES = """
    CREATE TABLE calls (thread, start, length, name, id, flops, bytes);
    CREATE TABLE kernels (id, name, length, is_copy);
    CREATE TABLE launched (id PRIMARY KEY, length);
"""
_CALLS_IN_ORDER = """
    SELECT thread, start, calls.length, name, flops, bytes, coalesce(launched.length, 0)
    FROM calls LEFT JOIN launched USING (id) ORDER BY thread, start, calls.length DESC, calls.rowid
"""
_KERNELS_OF_NO_CALL = """
    SELECT name, is_copy, count(*), sum(length) FROM kernels
    WHERE id IS NULL OR id NOT IN (SELECT id FROM calls WHERE id IS NOT NULL) GROUP BY name, is_copy
"""


@dataclass
class Totals:
    calls: int
    host_nanoseconds: int
    device_nanoseconds: int
    flops: int | None  # It is None if the op is uncounted.
    bytes: int | None

    def add(self, other: "Totals") -> None:
        self.calls += other.calls
        self.host_nanoseconds += other.host_nanoseconds
        self.device_nanoseconds += other.device_nanoseconds
        self.flops = None if self.flops is None or other.flops is None else self.flops + other.flops
        self.bytes = None if self.bytes is None or other.bytes is None else self.bytes + other.bytes


class Rows(dict[tuple[str, bool], Totals]):
    """Totals, keyed by the op's name and by whether it is counted, since a formula may cover only some of its calls."""

    def add(self, name: str, totals: Totals) -> None:
        if (known := self.setdefault((name, totals.flops is not None), totals)) is not totals:
            known.add(totals)

    def absorb(self, other: "Rows") -> None:
        for (name, _), totals in other.items():
            self.add(name, totals)


@dataclass
class _OpenCall:
    name: str
    end: int
    own: Totals  # This includes the host time of nested calls, but only the call's own kernels.
    nested: Rows = field(default_factory=Rows)

    def rows(self) -> Rows:
        """Returns the call's rows. It absorbs its nested calls, unless it only wraps them or would hide their FLOPs."""
        rows, own, nested = Rows(), self.own, self.nested.values()
        is_wrapper = bool(_SCAFFOLDING.match(self.name)) or ops.only_calls_others(self.name)
        hides_a_count = any(each.flops for each in nested)
        if own.flops is not None or (ops.overloads(self.name) and not is_wrapper and not hides_a_count):
            own.device_nanoseconds += sum(each.device_nanoseconds for each in nested)
            if own.flops is None and not ops.computes(self.name):
                own.flops = 0
                if own.bytes is None and all(each.bytes is not None for each in nested):
                    # These are the bytes of the copy that it made.
                    own.bytes = sum(each.bytes or 0 for each in nested) or None
            rows.add(self.name, own)
            return rows
        own.host_nanoseconds -= sum(each.host_nanoseconds for each in nested)
        is_overhead = is_wrapper and not own.device_nanoseconds
        own.flops = own.bytes = 0 if is_overhead else None
        self.nested.add(OVERHEAD if is_overhead else self.name, own)
        return self.nested


def add_up(events: Iterable[Any]) -> Rows:
    with contextlib.closing(sqlite3.connect("")) as database:  # A database with no name is a temporary file.
        database.executescript(_TABLES)
        _store(events, database)
        database.execute("INSERT INTO launched SELECT id, sum(length) FROM kernels WHERE id IS NOT NULL GROUP BY id")
        rows = Rows()
        for _, calls in itertools.groupby(database.execute(_CALLS_IN_ORDER), key=lambda call: call[0]):
            rows.absorb(_one_thread(calls))
        for name, is_copy, count, length in database.execute(_KERNELS_OF_NO_CALL):
            rows.add(name, Totals(count, 0, length, 0 if is_copy else None, None))
    return rows


def _store(events: Iterable[Any], database: sqlite3.Connection) -> None:
    seen: collections.Counter[str] = collections.Counter()
    for number, event in enumerate(events, 1):
        if not isinstance(event, dict) or event.get("ph") != "X":
            continue
        try:
            category, name, args = event.get("cat", "").lower(), event["name"], event.get("args") or {}
            link = args.get("External id") or None
            if category in _DEVICE_CATEGORIES:
                kernel = link, name, _nanoseconds(event["dur"]), category != "kernel"
                database.execute("INSERT INTO kernels VALUES (?, ?, ?, ?)", kernel)
            elif category == "cpu_op":
                flops, moved = cost_of(name, args)
                when = repr((event["pid"], event["tid"])), _nanoseconds(event["ts"]), _nanoseconds(event["dur"])
                database.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?)", (*when, name, link, flops, moved))
                seen.update(calls=1, shapes="Input Dims" in args)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, sqlite3.ProgrammingError) as error:
            raise TraceError(f"event {number} ({event.get('name')!r}) is malformed: {error!r}") from None
    if not seen["calls"]:
        raise TraceError(
            "it holds no PyTorch ops. Record it with torch.profiler, and ProfilerActivity.CPU among its activities"
        )
    if not seen["shapes"]:
        raise TraceError("it holds no shapes. Record it with torch.profiler.profile(record_shapes=True)")


def _nanoseconds(microseconds: Any) -> int:
    return int(Decimal(microseconds) * 1000)


def _one_thread(calls: Iterator[Any]) -> Rows:
    rows = Rows()
    stack: list[_OpenCall] = []

    def close() -> None:
        closed = stack.pop().rows()
        (stack[-1].nested if stack else rows).absorb(closed)

    for _, start, length, name, flops, moved, launched in calls:
        while stack and stack[-1].end <= start:
            close()
        # Rounding can make a call seem to end after its parent.
        end = min(start + length, stack[-1].end) if stack else start + length
        stack.append(_OpenCall(name, end, Totals(1, end - start, launched, flops, moved)))
    while stack:
        close()
    return rows
