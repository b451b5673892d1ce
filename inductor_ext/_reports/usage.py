"""Measures what one call of the user's function takes: time, launches and memory."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

from torch._C._profiler import _EventType

from inductor_ext._core.compat.watching import GeneratedGraph
from inductor_ext._flops import ops
from inductor_ext._measure import timing
from inductor_ext._reports.subject import Subject

_FEWEST_CALLS, _MOST_CALLS = 5, 200


class Usage(NamedTuple):
    launches: int
    peak_bytes: int
    device_seconds: float | None


def one_call(subject: Subject, fn: Callable[..., Any]) -> tuple[Any, float]:
    """Returns the results of one call from the original state, and its time in seconds."""
    subject.state.restore()
    return timing.timed_call(lambda: subject.call(fn), subject.state.gpus)


def median_seconds(subject: Subject, fn: Callable[..., Any]) -> float:
    state = subject.state
    return timing.wall_seconds([lambda: subject.call(fn)], state.gpus, _FEWEST_CALLS, _MOST_CALLS, state.restore)[0]


def profiled(subject: Subject, fn: Callable[..., Any], graphs: Sequence[GeneratedGraph]) -> Usage:
    """On a GPU, launches are the kernels that ran. On a CPU they are generated kernels and ATen ops that touch data."""
    gpus = subject.state.gpus
    subject.state.restore()
    with _counting_kernels(graphs) as calls:
        recording = timing.profiled_call(lambda: subject.call(fn), gpus)
    kinds = {device.type.upper() for device in gpus} or {"CPU"}
    allocations = [
        each for each in recording.events() if each.name() == "[memory]" and each.device_type().name in kinds
    ]
    sizes = [each.nbytes() for each in sorted(allocations, key=lambda each: each.start_ns())]
    peak = max(itertools.accumulate(sizes, initial=0))
    if not gpus:
        return Usage(calls.total() + sum(map(_aten_calls, recording.experimental_event_tree())), peak, None)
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
def _counting_kernels(graphs: Sequence[GeneratedGraph]) -> Iterator[collections.Counter[str]]:
    """Counts the calls of generated kernels, because the profiler does not see those that run on a CPU."""
    calls: collections.Counter[str] = collections.Counter()

    def counted(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls[name] += 1
            return kernel(*args, **kwargs)

        return call

    with contextlib.ExitStack() as patches:
        # Graphs with the same code share a module.
        for module, name in {(graph.module, group.kernel) for graph in graphs for group in graph.groups}:
            if callable(kernel := getattr(module, name, None)):
                patches.enter_context(mock.patch.object(module, name, counted(name, kernel)))
        yield calls
