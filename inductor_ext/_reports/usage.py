"""What one call takes: time, launches and memory."""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile

from inductor_ext._flops import ops
from inductor_ext._reports.generated import Graph
from inductor_ext._reports.subject import Subject

_FEWEST_CALLS, _MOST_CALLS = 5, 200
_ENOUGH_SECONDS = 0.3


class Usage(NamedTuple):
    launches: int
    peak_bytes: int
    device_seconds: float | None


def _accelerators(subject: Subject) -> list[torch.device]:
    return [device for device in subject.state.devices if device.type in ("cuda", "xpu")]


def _wait(subject: Subject) -> None:
    for device in _accelerators(subject):
        torch.get_device_module(device).synchronize(device)


def one_call(subject: Subject, fn: Callable[..., Any]) -> tuple[Any, float]:
    """Its results, and the seconds from an idle device to a finished one."""
    subject.state.restore()
    _wait(subject)
    start = time.perf_counter()
    results = subject.call(fn)
    _wait(subject)
    return results, time.perf_counter() - start


def median_seconds(subject: Subject, fn: Callable[..., Any]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (sum(times) < _ENOUGH_SECONDS and len(times) < _MOST_CALLS):
        times.append(one_call(subject, fn)[1])
    return statistics.median(times)


def profiled(subject: Subject, fn: Callable[..., Any], graphs: Sequence[Graph]) -> Usage:
    """On a GPU, launches are the kernels that ran. On a CPU they are generated kernels and ATen ops that touch data."""
    kinds = {device.type.upper() for device in _accelerators(subject)}
    subject.state.restore()
    _wait(subject)
    activities = [getattr(ProfilerActivity, kind) for kind in ("CPU", *kinds)]
    with _counting_kernels(graphs) as calls, profile(activities=activities, profile_memory=True) as profiler:
        subject.call(fn)
        _wait(subject)
    recording = profiler.profiler.kineto_results
    events = sorted(recording.events(), key=lambda event: event.start_ns())
    on_device = [event for event in events if event.device_type().name in (kinds or {"CPU"})]
    peak = max(itertools.accumulate((event.nbytes() for event in on_device if event.name() == "[memory]"), initial=0))
    if not kinds:
        return Usage(calls.total() + sum(map(_aten_calls, recording.experimental_event_tree())), peak, None)
    kernels = [event for event in on_device if event.name() != "[memory]" and not event.is_user_annotation()]
    return Usage(len(kernels), peak, sum(event.duration_ns() for event in kernels) / 1e9)


def _aten_calls(event: Any) -> int:
    is_op = (
        event.tag == _EventType.TorchOp and event.name.partition("::")[0] != "inductor" and ops.overloads(event.name)
    )
    if is_op and not ops.only_calls_others(event.name):
        return not ops.is_bookkeeping(event.name)
    return sum(map(_aten_calls, event.children))


@contextlib.contextmanager
def _counting_kernels(graphs: Sequence[Graph]) -> Iterator[collections.Counter[str]]:
    """The profiler does not see generated kernels that run on a CPU."""
    calls: collections.Counter[str] = collections.Counter()

    def counted(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls[name] += 1
            return kernel(*args, **kwargs)

        return call

    with contextlib.ExitStack() as patches:
        # Graphs with the same code share a module.
        for module, name in {(graph.module, loop.kernel) for graph in graphs for loop in graph.loops}:
            if callable(kernel := getattr(module, name, None)):
                patches.enter_context(mock.patch.object(module, name, counted(name, kernel)))
        yield calls
