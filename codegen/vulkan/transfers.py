"""Decides, while the wrapper is written, when each buffer moves between the host and the device.

The wrapper allocates its tensors on the CPU as it always does. The memory of one that stays on the device is never
touched. Only the homes of buffers move (see ``homes``), under their names in the wrapper.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from inductor_ext._core.compat.watching import note_transfers
from inductor_ext.codegen.asserts.nodes import KeepAlive, Report
from inductor_ext.codegen.vulkan.homes import (
    bytes_on_device,
    home_of,
    homes_mutated,
    homes_of_library_views,
    homes_used,
    homes_written,
)

CALL = "vulkan"  # In the wrapper, this variable holds the ``runtime.Call``.


def _passed(homes: Iterable[str]) -> list[str]:
    return [f"{home}={home}" for home in homes]


class Transfers:
    def __init__(self, scheduler: Scheduler, is_shader: Callable[[BaseSchedulerNode], bool]) -> None:
        self._scheduler = scheduler
        self._is_shader = is_shader
        self._on_device: set[str] = set()
        self._only_on_device: set[str] = set()
        self._written_on_host: set[str] = set()
        self._uploaded_first: list[str] = []
        self._unneeded: set[str] = set()
        self._may_have_failed = False

    def around_codegen(self, write_nodes: Callable[[], None]) -> None:
        """Writes the lines with which the wrapper's function begins and ends, around those of its nodes."""
        nodes = self._scheduler.nodes = self._with_late_reports(self._scheduler.nodes)
        self._scheduler.compute_last_usage()
        self._shaders_left = sum(map(self._is_shader, nodes))
        self._outputs = set(map(home_of, V.graph.get_output_names()))
        self._views = homes_of_library_views()
        self._last_used_by = defaultdict(set)
        last_users = {home: node for node in nodes for home in homes_used(node)}
        for home, node in last_users.items():
            self._last_used_by[node].add(home)
        lines: list[Any] = V.graph.wrapper_code.lines
        lines.append(f"{CALL} = vulkan_program.begin()")
        start = len(lines)
        write_nodes()
        self._download(self._outputs.difference(V.graph.graph_inputs))
        self._check()
        self._download(V.graph.graph_inputs)
        self._write("end")
        weights = [home for home in self._uploaded_first if config.freezing and home in V.graph.constants]
        others = [home for home in self._uploaded_first if home not in weights]
        note_transfers(resident=len(weights), uploads=len(others))
        calls = {"keep": weights, "upload": others}
        lines[start:start] = [f"{CALL}.{verb}({', '.join(_passed(homes))})" for verb, homes in calls.items() if homes]

    def _runs_on_host(self, node: BaseSchedulerNode) -> bool:
        is_idle = isinstance(node, NopKernelSchedulerNode) or isinstance(node.node, KeepAlive)
        return not is_idle and not self._is_shader(node)

    def _with_late_reports(self, nodes: Sequence[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        """Moves the reports of asserts behind the shaders that follow them, so that the host waits only once.

        A shader cannot fault, and what it writes reaches the user's tensors only after the reports.
        """
        ordered: list[BaseSchedulerNode] = []
        reports: list[BaseSchedulerNode] = []
        for node in nodes:
            if isinstance(node.node, Report):
                reports.append(node)
                continue
            if self._runs_on_host(node):
                ordered, reports = ordered + reports, []
            ordered.append(node)
        return ordered + reports

    def before_node(self, node: BaseSchedulerNode) -> None:
        """Frees what no node needs any more, and brings down what ``node`` needs if it runs on the host."""
        self._free(self._unneeded - self._outputs - self._only_on_device.intersection(V.graph.graph_inputs))
        self._unneeded = self._last_used_by[node]
        if not self._runs_on_host(node):
            return
        if not isinstance(node.node, Report):  # If an assert has failed too, its message is the more useful one.
            self._check()
        results = set() if self._shaders_left else self._outputs.difference(V.graph.graph_inputs)
        self._download(homes_used(node) | results)
        written = homes_written(node)
        if written & self._views and homes_mutated(node):
            written |= self._views - self._only_on_device  # The device's copy of any of these may now be out of date.
        self._written_on_host |= written
        self._free(written)

    def before_shader(self, homes: Sequence[str], written: Collection[str], may_fail: bool) -> None:
        """Gives each of ``homes`` a buffer on the device, with the host's content if it has any."""
        missing = [home for home in dict.fromkeys(homes) if home not in self._on_device]
        from_host = [home for home in missing if home in self._written_on_host]
        given = [home for home in missing if home not in from_host and home not in V.graph.name_to_buffer]
        python = V.graph.wrapper_code.codegen_python_sizevar
        self._uploaded_first += given
        self._write("upload", *_passed(from_host), if_any=True)
        fresh = [f"{home}={python(bytes_on_device(home))}" for home in missing if home not in (*from_host, *given)]
        self._write("allocate", *fresh, if_any=True)
        note_transfers(uploads=len(from_host), midway=len(from_host))
        self._on_device.update(missing)
        self._only_on_device.update(written)
        self._may_have_failed |= may_fail
        self._shaders_left -= 1

    def _download(self, homes: Iterable[str]) -> None:
        """Brings down those that the host lacks. An input is passed by name, as its variable may be deleted by now."""
        stale = sorted(self._only_on_device.intersection(homes))
        inputs = [home for home in stale if home in V.graph.graph_inputs]
        self._write("download", *map(repr, inputs), *_passed(home for home in stale if home not in inputs), if_any=True)
        note_transfers(downloads=len(stale), midway=len(stale) * bool(self._shaders_left))
        self._only_on_device.difference_update(stale)

    def _free(self, homes: set[str]) -> None:
        self._write("free", *map(repr, sorted(homes & self._on_device)), if_any=True)
        self._on_device -= homes
        self._only_on_device -= homes

    def _check(self) -> None:
        if self._may_have_failed:
            self._write("check")
        self._may_have_failed = False

    def _write(self, method: str, *arguments: str, if_any: bool = False) -> None:
        if arguments or not if_any:
            V.graph.wrapper_code.writeline(f"{CALL}.{method}({', '.join(arguments)})")
