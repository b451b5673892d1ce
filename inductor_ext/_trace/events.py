"""Sorts the events of a trace into ops, launches and kernels, and stores them in a database.

Events come in any order and may not fit in memory, so they pass through a temporary database, which sorts on disk.
"""

import collections
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from inductor_ext._trace.costs import cost_of
from inductor_ext._trace.families import family_of_call
from inductor_ext._trace.file import TraceError

# Each group of categories has today's names and those of older releases of torch, in lower case.
_OPS = ("cpu_op", "operator")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_SUFFIXES = ("runtime", "driver")
# These events only label spans of time, or describe the profiler's own work.
_REMARKS = ("user_annotation", "gpu_user_annotation", "python_function", "trace", "overhead", "cuda_sync")

# A kernel's ``recent`` is the process of the last op before it in the file. Its ``call`` is a row of ``calls``.
_TABLES = """
    CREATE TABLE calls (process, thread, start, length, name, id, flops, bytes, family);
    CREATE TABLE launches (process, thread, start, correlation, is_graph);
    CREATE TABLE kernels (process, recent, id, correlation, name, length, is_copy, call);
"""


@dataclass
class Survey:
    """What the trace holds, apart from the numbers of its ops."""

    has_shapes: bool = False
    # These are the processes of the ops, in the order of the file. One appears again if another came in between.
    processes: list[str] = field(default_factory=list)
    unread: collections.Counter[str] = field(default_factory=collections.Counter)  # It counts events by category.


def store(events: Iterable[Any], database: sqlite3.Connection) -> Survey:
    database.executescript(_TABLES)
    survey = Survey()
    for number, event in enumerate(events, 1):
        if not isinstance(event, dict) or event.get("ph") != "X":
            continue
        try:
            _store_event(event, database, survey)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, sqlite3.ProgrammingError) as error:
            name = " ".join(str(event.get("name", "with no name")).split())
            fault = f'it has no field "{error.args[0]}"' if isinstance(error, KeyError) else "a field has a wrong type"
            raise TraceError(f"event {number} ({name}) is malformed: {fault}") from None
    if not survey.processes:
        raise TraceError(
            "it holds no PyTorch ops. Record it with torch.profiler, and ProfilerActivity.CPU among its activities"
        )
    return survey


def _store_event(event: Mapping[str, Any], database: sqlite3.Connection, survey: Survey) -> None:
    category, name, args = event.get("cat", "").lower(), event["name"], event.get("args") or {}
    link, correlation = args.get("External id") or args.get("external id") or None, args.get("correlation") or None
    if category == "kernel" or category in _COPIES:
        recent = survey.processes[-1] if survey.processes else None
        # Some releases repeat the correlation id in place of the op's id.
        links = None if link == correlation else link, correlation
        kernel = str(event.get("pid")), recent, *links, name, _nanoseconds(event["dur"]), category != "kernel"
        database.execute("INSERT INTO kernels VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", kernel)
    elif category in _OPS:
        call = *_place(event), _nanoseconds(event["dur"]), name, link, *cost_of(name, args), family_of_call(name, args)
        database.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", call)
        survey.has_shapes |= "Input Dims" in args
        # Two entries for a process already show that the ranks are mixed, and the list must not grow with the file.
        if survey.processes[-1:] != [call[0]] and survey.processes.count(call[0]) < 2:
            survey.processes.append(call[0])
    elif category.endswith(_LAUNCH_SUFFIXES):
        launch = *_place(event), correlation, "GraphLaunch" in name
        database.execute("INSERT INTO launches VALUES (?, ?, ?, ?, ?)", launch)
    elif category not in _REMARKS:
        survey.unread[event.get("cat") or "none"] += 1


def _place(event: Mapping[str, Any]) -> tuple[str, str, int]:
    """Returns the process, the thread and the start of an event on the host."""
    return str(event["pid"]), str(event["tid"]), _nanoseconds(event["ts"])


def _nanoseconds(microseconds: Any) -> int:
    return int(Decimal(microseconds) * 1000)
