"""Times calls: by the wall clock, by the replay of a CUDA graph, or by the profiler's record of the kernels."""

import contextlib
import itertools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

SAMPLES = 9
_TURN = 3  # A function gets this many calls in a row, since the first of them finds the caches cold.
_ENOUGH_SECONDS = 0.3

Run = Callable[[], Any]


def timed_call(run: Run, devices: Collection[torch.device]) -> tuple[Any, float]:
    """Returns the result of ``run``, and the seconds from idle devices to finished ones."""
    _wait_for(devices)
    start = time.perf_counter()
    result = run()
    _wait_for(devices)
    return result, time.perf_counter() - start


def wall_seconds(
    runs: Sequence[Run],
    devices: Collection[torch.device],
    fewest: int = SAMPLES,
    most: int = SAMPLES,
) -> list[float]:
    """Returns the median of each list from ``wall_samples``."""
    return list(map(statistics.median, wall_samples(runs, devices, fewest, most)))


def wall_samples(
    runs: Sequence[Run], devices: Collection[torch.device], fewest: int, most: int, reset: Run = lambda: None
) -> list[list[float]]:
    """Returns the times of the calls of each of ``runs``. They take turns, so that a busy spell slows them alike.

    Each is called ``fewest`` times, and a fast one up to ``most`` times. ``reset`` runs before each call, untimed.
    """
    samples: list[list[float]] = [[] for _ in runs]

    def needs_more(times: list[float]) -> bool:
        return len(times) < fewest or (len(times) < most and sum(times) < _ENOUGH_SECONDS)

    while any(map(needs_more, samples)):
        for (run, times), _ in itertools.product(zip(runs, samples), range(_TURN)):
            if needs_more(times):
                reset()
                times.append(timed_call(run, devices)[1])
    return samples


def microseconds_per_call(
    fns: Sequence[Callable[..., Any]], inputs: Sequence[tuple[Tensor, ...]], device: torch.device
) -> list[float]:
    """Returns the median time of each function over rounds of one call on each of ``inputs``.

    On CUDA a round is the replay of one graph, so that launches cost nothing.
    """

    def warm_round(fn: Callable[..., Any]) -> Run:
        fn(*inputs[0])
        return lambda: [fn(*args) for args in inputs]

    rounds = map(warm_round, fns)
    seconds = map(_replay_seconds, rounds) if device.type == "cuda" else wall_seconds(list(rounds), [device])
    return [1e6 * each / len(inputs) for each in seconds]


def profiled_call(run: Run, devices: Collection[torch.device]) -> Any:
    """Returns the profiler's record of one call, with its allocations and the kernels on the GPUs among ``devices``."""
    activities = [getattr(ProfilerActivity, kind.upper()) for kind in {"cpu", *(device.type for device in devices)}]
    _wait_for(devices)
    profiler: Any = profile(activities=activities, profile_memory=True)
    with _without_chatter():
        profiler.start()
    try:
        timed_call(run, devices)
    finally:
        with _without_chatter():
            profiler.stop()
    return profiler.profiler.kineto_results


def gpu_kernel_seconds(recording: Any, names: Container[str] | None = None) -> list[float]:
    """Returns the time of each GPU kernel in a result of ``profiled_call``, or of each that has one of ``names``."""
    on_gpu = [event for event in recording.events() if event.device_type().name != "CPU"]
    kernels = [each for each in on_gpu if each.name() != "[memory]" and not each.is_user_annotation()]
    return [each.duration_ns() / 1e9 for each in kernels if names is None or each.name() in names]


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Hides the lines that the profiler prints as it starts and stops. Its C++ writes them straight to descriptor 2."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _replay_seconds(run: Run) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()  # All outputs stay alive, or each call would write to the same lines of the cache.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


def _wait_for(devices: Collection[torch.device]) -> None:
    for device in devices:
        torch.get_device_module(device).synchronize(device)
