"""Runs one call under several backends: checks each against eager, profiles it, and times them all in turns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import fresh_cache

from inductor_ext._core.compat.watching import watching_codegen
from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext._core.settings import OPTION_PREFIX
from inductor_ext._flops.counter import FlopCounter
from inductor_ext._measure.caches import without_graph_caches
from inductor_ext._reports import usage, verdict
from inductor_ext._reports.contents import float_types_of_arrays
from inductor_ext._reports.leftovers import lowered_nodes
from inductor_ext._reports.subject import Results, Subject, cause_of

OURS = "inductor_ext"
WITHOUT = "without "  # A contender that has one family switched off is named by this prefix and the family.

_CALLS_BEFORE_JUDGING = 2  # CUDA graphs take over only after so many calls.


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    mismatch: str | None  # This says how it differs from eager, or what it raised.
    error: float | None = None
    launches: int | None = None
    compile_seconds: float | None = None
    seconds: float | None = None
    device_seconds: float | None = None
    peak_bytes: int | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    spread_seconds: float | None = None  # It is half the distance between the quartiles of the timed calls.


class Contest(contextlib.ExitStack):
    """Collects the contenders for one subject. Their compiled code lives until the contest is closed."""

    def __init__(self, subject: Subject, tolerance: float | None, dynamic: bool | None, mode: str | None) -> None:
        super().__init__()
        self._subject = subject
        self._compile = functools.partial(subject.compiled, dynamic=dynamic, mode=mode)
        self._contenders: list[Contender] = []
        self._runnable: dict[str, Callable[..., Any]] = {}
        self.families_in_use: set[str | None] = set()
        self.untouched_share: float | None = None
        results, _ = usage.one_call(subject, subject.eager)
        self.bytes = _least_traffic(subject, results)
        want = verdict.Outcome.of(results, subject.state)
        # NumPy's arithmetic is not seen by the state's dispatch mode, but its types count just as much.
        array_types = float_types_of_arrays({**want.outputs, **want.changed})
        step = verdict.coarsest_step(subject.state.float_types | array_types, subject.state.devices)
        self._judge = functools.partial(verdict.judge, want=want, step=step, tolerance=tolerance)
        self.counter = FlopCounter(display=False)
        subject.state.restore()
        with self.counter.mod_tracker.paused(), self.counter:
            subject.call(subject.eager)

    def warm_up(self, options: Mapping[str, Any]) -> None:
        """The first compile in a process starts workers and probes the toolchain, which no contender should pay for."""
        ours = {name: value for name, value in options.items() if name.startswith(OPTION_PREFIX)}
        for device in self._subject.state.devices - {torch.device("cpu")} or {torch.device("cpu")}:
            x = torch.ones(8, device=device)
            with (
                Subject(torch.neg, [x], backward=False) as subject,
                subject.compiled(OURS, options=ours) as compiled,
                without_graph_caches(),
            ):
                compiled(x)

    def add_eager(self) -> None:
        self._contenders.append(self._tried("eager", self._subject.eager, is_compiled=False))

    def add_compiled(self, name: str, backend: str, options: Mapping[str, Any]) -> None:
        self.enter_context(without_graph_caches())
        fn = self.enter_context(self._compile(backend, options=options))
        with fresh_cache():
            try:
                self._contenders.append(self._tried(name, fn, is_compiled=True))
            except Exception as error:  # Eager ran, so this is a finding, and the other contenders still count.
                self._contenders.append(Contender(name, cause_of(error)))

    def timed(self) -> list[Contender]:
        """Times the contenders in turns, so that a busy spell of the machine slows them alike, and returns them."""
        times = dict(zip(self._runnable, usage.times_in_turns(self._subject, list(self._runnable.values()))))
        return [self._with_time(each, *times[each.name]) if each.name in times else each for each in self._contenders]

    def _tried(self, name: str, fn: Callable[..., Any], is_compiled: bool) -> Contender:
        """Checks and profiles ``fn``. Until it is timed, ``compile_seconds`` holds the time of its whole first call."""
        with collecting_decisions() as decisions, watching_codegen() as graphs:
            first_seconds, *_ = (usage.one_call(self._subject, fn)[1] for _ in range(_CALLS_BEFORE_JUDGING))
        outcome = verdict.Outcome.of(usage.one_call(self._subject, fn)[0], self._subject.state)
        error, mismatch = self._judge(outcome)
        launches, peak_bytes, device_seconds = usage.profiled(self._subject, fn, graphs)
        if name == OURS:
            self.families_in_use = {each.family for each in decisions if each.choice is not Choice.STOCK}
            if not any(graph.transfers for graph in graphs):  # The call of a shader returns before the shader has run.
                self.untouched_share = 1 - usage.share_of_kernels(self._subject, fn, graphs, lowered_nodes(decisions))
        self._runnable[name] = fn
        compile_seconds = first_seconds if is_compiled else None
        return Contender(name, mismatch, error, launches, compile_seconds, None, device_seconds, peak_bytes)

    def _with_time(self, contender: Contender, seconds: float, spread_seconds: float) -> Contender:
        busy_seconds, first_seconds = contender.device_seconds or seconds, contender.compile_seconds
        return dataclasses.replace(
            contender,
            seconds=seconds,
            spread_seconds=spread_seconds,
            compile_seconds=first_seconds and max(first_seconds - seconds, 0),
            bytes_per_second=self.bytes / busy_seconds or None,
            flops_per_second=self.counter.get_total_flops() / busy_seconds or None,
        )


def _least_traffic(subject: Subject, results: Results) -> int:
    """Counts the bytes of each tensor that the call reads, and of each that it returns or changes, once."""
    gradients = *results.argument_gradients, *results.parameter_gradients
    returned = [*results.outputs.values(), *gradients, *subject.state.written]
    written = {id(each): each.numel() * each.element_size() for each in returned if isinstance(each, Tensor)}
    return subject.state.bytes_read + sum(written.values())
