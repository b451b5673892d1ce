"""Finds the op that launched each kernel of a stored trace.

A kernel usually carries the id of its op. Otherwise its correlation id leads to the runtime's launch call, and the op
is the innermost one that was running on that thread at that moment.
"""

import heapq
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from inductor_ext._trace.file import TraceError

_INDEXES = """
    CREATE INDEX calls_by_id ON calls (id);
    CREATE INDEX launches_by_correlation ON launches (correlation);
    CREATE INDEX kernels_by_correlation ON kernels (correlation);
"""
# A kernel whose process is not known may belong to any.
_SAME_PROCESS = "coalesce(kernels.process = other.process, true)"
_ITS_CALLS = f"FROM calls other WHERE other.id = kernels.id AND {_SAME_PROCESS}"
_ITS_LAUNCHES = f"FROM launches other WHERE other.correlation = kernels.correlation AND {_SAME_PROCESS}"
_AMBIGUOUS = f"""
    SELECT 1 FROM kernels WHERE (SELECT count(*) {_ITS_CALLS}) > 1
    OR id IS NULL AND (SELECT count(DISTINCT other.process) {_ITS_LAUNCHES}) > 1
"""
# The kernels of a CUDA graph come from many ops that the trace does not show, so they are listed by their own names.
_LINK_BY_ID = f"""
    UPDATE kernels SET call = (SELECT other.rowid {_ITS_CALLS})
    WHERE NOT EXISTS (SELECT 1 {_ITS_LAUNCHES} AND is_graph)
"""
_CALL_SPANS = "SELECT process, thread, start, 0, -length, rowid FROM calls ORDER BY 1, 2, 3, 5, 6"
_LAUNCH_MOMENTS = f"""
    SELECT other.process, thread, start, 1, 0, kernels.rowid FROM kernels JOIN launches other USING (correlation)
    WHERE id IS NULL AND {_SAME_PROCESS} AND NOT is_graph ORDER BY 1, 2, 3, 6
"""


def link_kernels(database: sqlite3.Connection, processes: Sequence[str]) -> None:
    """Fills in the ``call`` of each kernel that has one. ``processes`` is as in ``Survey``."""
    database.executescript(_INDEXES)
    database.execute(f"UPDATE kernels SET process = {_process_of_a_kernel(database, processes)}")
    if database.execute(_AMBIGUOUS).fetchone():
        raise TraceError(
            "it mixes several ranks or runs whose ids collide, so a kernel cannot be matched with its op."
            " Give one rank's file at a time"
        )
    database.execute(_LINK_BY_ID)
    database.execute("CREATE TABLE enclosing (kernel INTEGER PRIMARY KEY, call)")
    database.executemany("INSERT OR IGNORE INTO enclosing VALUES (?, ?)", _enclosing_calls(database))
    database.execute(
        "UPDATE kernels SET call = (SELECT call FROM enclosing WHERE kernel = kernels.rowid) WHERE id IS NULL"
    )


def _process_of_a_kernel(database: sqlite3.Connection, processes: Sequence[str]) -> str:
    """Returns the SQL for the process that launched a kernel. Each rank numbers its events from the same start.

    The profiler gives a kernel the number of its device as ``pid``. Tools that merge traces may put the rank there.
    """

    def values(column: str) -> set[str]:
        return {value for (value,) in database.execute(f"SELECT DISTINCT {column} FROM kernels")}

    if values("process") == set(processes):
        return "process"
    is_one_file_after_another = len(processes) == len(set(processes)) and values("recent") == set(processes)
    return "recent" if is_one_file_after_another else "NULL"


def _enclosing_calls(database: sqlite3.Connection) -> Iterator[tuple[int, int]]:
    """Yields each kernel that has no op's id, with the innermost call around its launch."""
    open_calls: list[tuple[Any, int]] = []  # Each is the place at which the call ends, and its row.
    moments = heapq.merge(database.execute(_CALL_SPANS), database.execute(_LAUNCH_MOMENTS))
    for process, thread, start, is_launch, minus_length, row in moments:
        while open_calls and open_calls[-1][0] < (process, thread, start):
            open_calls.pop()
        if not is_launch:
            open_calls.append(((process, thread, start - minus_length), row))
        elif open_calls:
            yield row, open_calls[-1][1]
