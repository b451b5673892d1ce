"""Measures whole models under stock Inductor and under inductor-ext.

Each backend has a process of its own with empty caches, so that the first compile of one does not serve the other.
"""

import contextlib
import itertools
import multiprocessing
import operator
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from inductor_ext.benchmarks.models.library import Model
from inductor_ext.benchmarks.models.step import Step

_BACKENDS = "inductor", "inductor_ext"
_TURNS = 5
# These errors of the output and of the gradients pass even if eager's are smaller, as they are in float32. One input
# that is rounded to the other side of a ReLU's kink moves a model's gradients by about 1e-3, under stock too.
_HARMLESS_ERRORS = 1e-5, 5e-3

_steps: list[Step] = []  # In a worker process, this holds the one step that the process runs.


@dataclass(frozen=True)
class Figures:
    """What one backend gave on one model. The device's time and the peak are known only on a GPU."""

    compile_seconds: float
    wall_seconds: float
    device_seconds: float | None
    peak_bytes: int | None
    # Each list has the relative error of the output, and in training also that of the parameters' gradients.
    errors: list[float]
    eager_errors: list[float]

    @property
    def is_wrong(self) -> bool:
        allowed = map(max, (2 * each for each in self.eager_errors), _HARMLESS_ERRORS)
        return not all(map(operator.le, self.errors, allowed))


@dataclass(frozen=True)
class ModelResult:
    name: str
    title: str
    stock: Figures
    ours: Figures

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ModelResult":
        return cls(saved["name"], saved["title"], Figures(**saved["stock"]), Figures(**saved["ours"]))

    def over_stock(self, figure: str) -> float:
        return getattr(self.ours, figure) / getattr(self.stock, figure)

    @property
    def speedup(self) -> float:
        """How many times as fast as stock we are: in device time, or on a CPU by the wall clock."""
        return 1 / self.over_stock("wall_seconds" if self.ours.device_seconds is None else "device_seconds")


class _Worker(contextlib.ExitStack):
    """A process that starts to compile one model with one backend, and then calls the methods of that step."""

    def __init__(self, model: Model, backend: str, device: torch.device) -> None:
        super().__init__()
        cache = self.enter_context(tempfile.TemporaryDirectory())
        self._process = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.first_call: Future[float] = self._process.submit(_compile, model.name, backend, device, cache)

    def call(self, method: Callable[[Step], Any]) -> Any:
        return self._process.submit(_call, method).result()


def _compile(name: str, backend: str, device: torch.device, cache: str) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=os.path.join(cache, "triton"))
    _steps.append(Step(name, backend, device))
    return _steps[0].compile_seconds()


def _call(method: Callable[[Step], Any]) -> Any:
    return method(_steps[0])


def measure(models: Sequence[Model], device: torch.device) -> Iterator[ModelResult]:
    """Compiles all of ``models`` with both backends at once, and then measures one model at a time."""
    with contextlib.ExitStack() as stack:
        pairs = [[stack.enter_context(_Worker(model, each, device)) for each in _BACKENDS] for model in models]
        wait([worker.first_call for pair in pairs for worker in pair])
        for model, pair in zip(models, pairs):
            yield ModelResult(model.name, model.title, *_figures(pair, device))


def _figures(workers: Sequence[_Worker], device: torch.device) -> Iterator[Figures]:
    """Checks and times compiled steps. They take turns, so that a busy spell of the machine slows them alike."""
    first_calls = [worker.first_call.result() for worker in workers]
    errors = [worker.call(Step.errors) for worker in workers]
    turns = [[worker.call(Step.wall_seconds) for worker in workers] for _ in range(_TURNS)]
    for worker, first_call, samples, (of_compiled, of_eager) in zip(workers, first_calls, zip(*turns), errors):
        busy, peak = (None, None) if device.type == "cpu" else worker.call(Step.device_seconds_and_peak_bytes)
        wall = statistics.median(itertools.chain(*samples))
        yield Figures(first_call, wall, busy, peak, of_compiled, of_eager)
