"""Measures what one call of the user's function takes: time, launches and memory."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple
from unittest import mock

from torch import fx
from torch._C._profiler import _EventType

from inductor_ext._core.compat.watching import GeneratedGraph
from inductor_ext._flops import ops
from inductor_ext._measure import timing
from inductor_ext._reports.subject import Subject

_FEWEST_CALLS, _MOST_CALLS = 9, 200


class Usage(NamedTuple):
    launches: int
    peak_bytes: int
    device_seconds: float | None


def one_call(subject: Subject, fn: Callable[..., Any]) -> tuple[Any, float]:
    """Returns the results of one call from the original state, and its time in seconds."""
    subject.state.restore()
    return timing.timed_call(lambda: subject.call(fn), subject.state.gpus)


def times_in_turns(subject: Subject, fns: Sequence[Callable[..., Any]]) -> list[tuple[float, float]]:
    """Returns the median time of each function, with half the distance between the quartiles of its times."""
    runs = [functools.partial(subject.call, fn) for fn in fns]
    samples = timing.wall_samples(runs, subject.state.gpus, _FEWEST_CALLS, _MOST_CALLS, subject.state.restore)
    return [(median, (upper - lower) / 2) for lower, median, upper in map(statistics.quantiles, samples)]


def share_of_kernels(
    subject: Subject, fn: Callable[..., Any], graphs: Sequence[GeneratedGraph], nodes: Set[fx.Node]
) -> float:
    """Returns the share of a call's time that goes to the generated kernels that hold any of ``nodes``.

    On a GPU it is a share of the device time.
    """
    names = {group.kernel for graph in graphs for group in graph.groups if not nodes.isdisjoint(group.nodes)}
    if gpus := subject.state.gpus:
        subject.state.restore()
        recording = timing.profiled_call(lambda: subject.call(fn), gpus)
        return sum(timing.gpu_kernel_seconds(recording, names)) / (sum(timing.gpu_kernel_seconds(recording)) or 1)
    with _timing_kernels(graphs) as calls:
        seconds = one_call(subject, fn)[1]
    return sum(length for name, length in calls if name in names) / seconds


def profiled(subject: Subject, fn: Callable[..., Any], graphs: Sequence[GeneratedGraph]) -> Usage:
    """On a GPU, launches are the kernels that ran. On a CPU they are generated kernels and ATen ops that touch data."""
    gpus = subject.state.gpus
    subject.state.restore()
    with _timing_kernels(graphs) as calls:
        recording = timing.profiled_call(lambda: subject.call(fn), gpus)
    kinds = {device.type.upper() for device in gpus} or {"CPU"}
    allocations = [
        each for each in recording.events() if each.name() == "[memory]" and each.device_type().name in kinds
    ]
    sizes = [each.nbytes() for each in sorted(allocations, key=lambda each: each.start_ns())]
    peak = max(itertools.accumulate(sizes, initial=0))
    if not gpus:
        return Usage(len(calls) + sum(map(_aten_calls, recording.experimental_event_tree())), peak, None)
    kernels = timing.gpu_kernel_seconds(recording)
    return Usage(len(kernels), peak, sum(kernels))


def _aten_calls(event: Any) -> int:
    is_op = (
        event.tag == _EventType.TorchOp and event.name.partition("::")[0] != "inductor" and ops.overloads(event.name)
    )
    if is_op and not ops.only_calls_others(event.name):
        return not ops.is_bookkeeping(event.name)
    return sum(map(_aten_calls, event.children))


@contextlib.contextmanager
def _timing_kernels(graphs: Sequence[GeneratedGraph]) -> Iterator[list[tuple[str, float]]]:
    """Collects the name and the time of each call of a generated kernel. The profiler does not see those on a CPU."""
    calls: list[tuple[str, float]] = []

    def timed(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result, seconds = timing.timed_call(lambda: kernel(*args, **kwargs), ())
            calls.append((name, seconds))
            return result

        return call

    with contextlib.ExitStack() as patches:
        # Graphs with the same code share a module.
        for module, name in {(graph.module, group.kernel) for graph in graphs for group in graph.groups}:
            if callable(kernel := getattr(module, name, None)):
                patches.enter_context(mock.patch.object(module, name, timed(name, kernel)))
        yield calls
