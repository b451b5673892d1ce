"""Adds up a trace by op, so that each moment and each FLOP is in exactly one row."""

import bisect
import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inductor_ext._flops import ops
from inductor_ext._trace.events import Survey, store
from inductor_ext._trace.families import family_of_name, written_out_attention
from inductor_ext._trace.links import link_kernels

OVERHEAD = "(dispatch and autograd)"

_SUBCLASS, _MODE = "PythonSubclass", "PythonDispatchMode"  # These events span a call of ``__torch_dispatch__``.
_SCAFFOLDING = re.compile(
    r"autograd::engine|torch::autograd::|\w+Backward\d+$|TorchDynamo Cache Lookup|Pregraph bytecode"
    rf"|{_SUBCLASS}$|{_MODE}$"
)
_LAUNCHED = """
    CREATE TABLE launched (call INTEGER PRIMARY KEY, length);
    INSERT INTO launched SELECT call, sum(length) FROM kernels WHERE call IS NOT NULL GROUP BY call;
"""
_IN_ORDER = "ORDER BY process, thread, start, calls.length DESC, calls.rowid"
_CALL_NAMES = f"SELECT process, thread, start, start + length, name FROM calls {_IN_ORDER}"
_CALLS = f"""
    SELECT process, thread, start, calls.length, name, family, flops, bytes, coalesce(launched.length, 0)
    FROM calls LEFT JOIN launched ON call = calls.rowid {_IN_ORDER}
"""
_KERNELS_OF_NO_CALL = "SELECT name, is_copy, count(*), sum(length) FROM kernels WHERE call IS NULL GROUP BY 1, 2"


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


class Key(NamedTuple):
    """Names a row. The calls of one op may differ in whether a formula covers them, and in their family."""

    name: str
    family: str | None
    is_counted: bool


class Rows(dict[Key, Totals]):
    def add(self, name: str, family: str | None, totals: Totals) -> None:
        if (known := self.setdefault(Key(name, family, totals.flops is not None), totals)) is not totals:
            known.add(totals)

    def absorb(self, other: "Rows") -> None:
        for (name, family, _), totals in other.items():
            self.add(name, family, totals)


class Sums(NamedTuple):
    rows: Rows
    survey: Survey
    has_unlinked_kernels: bool  # It is true if some kernel, other than a copy, reached no op.


@dataclass
class _OpenCall:
    name: str
    family: str | None
    end: int
    own: Totals  # This includes the host time of nested calls, but only the call's own kernels.
    nested: Rows = field(default_factory=Rows)
    is_dispatched_again: bool = False  # A subclass or ``vmap`` called the op again, on the tensors that really exist.
    may_be_on_fake_tensors: bool = False

    def rows(self) -> Rows:
        """Returns the call's rows. It absorbs its nested calls, unless it only wraps them or would hide their FLOPs."""
        rows, own, nested = Rows(), self.own, self.nested.values()
        nested_flops = sum(each.flops or 0 for each in nested)
        nested_device_time = sum(each.device_nanoseconds for each in nested)
        if self.may_be_on_fake_tensors and not nested_device_time and not own.device_nanoseconds:
            rows.add(OVERHEAD, None, Totals(1, own.host_nanoseconds, 0, 0, 0))
            return rows
        # Under ``vmap`` and DTensor, the outer call has the shapes of one sample or of all shards together.
        has_wrong_shapes = self.is_dispatched_again or (own.flops is not None and nested_flops > own.flops)
        is_wrapper = has_wrong_shapes or bool(_SCAFFOLDING.match(self.name)) or ops.only_calls_others(self.name)
        is_counted = own.flops is not None and not has_wrong_shapes
        if is_counted or (ops.overloads(self.name) and not is_wrapper and not nested_flops):
            own.device_nanoseconds += nested_device_time
            if own.flops is None and not ops.computes(self.name):
                own.flops = 0
                if own.bytes is None and all(each.bytes is not None for each in nested):
                    # These are the bytes of the copy that it made.
                    own.bytes = sum(each.bytes or 0 for each in nested) or None
            rows.add(self.name, self.family, own)
            return rows
        own.host_nanoseconds -= sum(each.host_nanoseconds for each in nested)
        is_overhead = is_wrapper and not own.device_nanoseconds
        own.flops = own.bytes = 0 if is_overhead else None
        self.nested.add(*((OVERHEAD, None) if is_overhead else (self.name, self.family)), own)
        return self.nested


def add_up(events: Iterable[Any]) -> Sums:
    with contextlib.closing(sqlite3.connect("")) as database:  # A database with no name is a temporary file.
        survey = store(events, database)
        link_kernels(database, survey.processes)
        database.executescript(_LAUNCHED)
        rows = Rows()
        for names, calls in zip(*(_by_thread(database.execute(query)) for query in (_CALL_NAMES, _CALLS))):
            rows.absorb(_one_thread(calls, list(written_out_attention(names))))
        unlinked = database.execute(_KERNELS_OF_NO_CALL).fetchall()
    for name, is_copy, count, length in unlinked:
        rows.add(name, family_of_name(name), Totals(count, 0, length, 0 if is_copy else None, None))
    return Sums(rows, survey, any(not is_copy for _, is_copy, _, _ in unlinked))


def _by_thread(calls: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Splits rows that start with a process and a thread into one stream for each thread, without those two."""
    return ((call[2:] for call in group) for _, group in itertools.groupby(calls, key=lambda call: call[:2]))


def _one_thread(calls: Iterator[Any], attention: Sequence[tuple[int, int]]) -> Rows:
    """Adds up the calls of one thread. ``attention`` holds the spans of time in which it computed attention."""
    rows = Rows()
    stack: list[_OpenCall] = []

    def close() -> None:
        closed = stack.pop().rows()
        (stack[-1].nested if stack else rows).absorb(closed)

    for start, length, name, family, flops, moved, launched in calls:
        while stack and stack[-1].end <= start:
            close()
        # Rounding can make a call seem to end after its parent.
        end = min(start + length, stack[-1].end) if stack else start + length
        span = bisect.bisect_right(attention, start, key=lambda each: each[0])
        if stack and stack[-1].family:
            family = stack[-1].family
        elif span and end <= attention[span - 1][1]:
            family = "attention"
        call = _OpenCall(name, family, end, Totals(1, end - start, launched, flops, moved))
        if stack and ops.overloads(stack[-1].name) and name in (stack[-1].name, _SUBCLASS, _MODE):
            stack[-1].is_dispatched_again = True
        # DTensor works out the shape of a result by running the op in a mode of its own, on tensors that hold no data.
        call.may_be_on_fake_tensors = name == _MODE and any(each.name == _SUBCLASS for each in stack)
        stack.append(call)
    while stack:
        close()
    return rows
