"""``compare``: checks and measures one call in eager, under stock Inductor and under this backend."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor
from torch._inductor.utils import fresh_cache

from inductor_ext._core.compat.watching import GeneratedGraph, watching_codegen
from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext._core.settings import OPTION_PREFIX, Settings
from inductor_ext._flops.counter import FlopCounter
from inductor_ext._reports import usage, verdict
from inductor_ext._reports.contents import float_types_of_arrays
from inductor_ext._reports.report import Report, number, plain, table
from inductor_ext._reports.subject import Results, Subject, cause_of, without_graph_caches
from inductor_ext.lowerings import FAMILIES

OURS = "inductor_ext"


@dataclass(frozen=True)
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


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    kind = "compare"

    matches: bool  # It is true if this backend gives eager's results.
    contenders: list[Contender]
    devices: list[str]
    backward: bool
    bytes: int
    flops: int
    uncounted: dict[str, int]

    def _parts(self) -> Iterator[RenderableType]:
        on_device = any(each.device_seconds for each in self.contenders)
        headings = ["", "error", "launches", "compile s", "run ms", *["device ms"] * on_device]
        rows = [
            [
                each.name + " (mismatch)" * bool(each.mismatch),
                "-" if each.error is None else f"{each.error:.1e}",
                number(each.launches),
                number(each.compile_seconds),
                number(each.seconds, 1e-3),
                *[number(each.device_seconds, 1e-3)] * on_device,
                number(each.peak_bytes, 1e6),
                number(each.bytes_per_second, 1e9),
                number(each.flops_per_second, 1e9),
            ]
            for each in self.contenders
        ]
        yield table([*headings, "peak MB", "GB/s", "GFLOP/s"], rows)
        work = "Forward and backward" if self.backward else "Forward"
        yield plain(f"\n{work} on {', '.join(self.devices)}: {self.bytes:,} bytes and {self.flops:,} FLOPs.")
        if self.uncounted:
            yield plain(f"Uncounted ops: {', '.join(self.uncounted)}")
        for each in self.contenders:
            if each.mismatch:
                yield plain(f"{each.name}: {each.mismatch}")


def compare(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = False,
    tolerance: float | None = None,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Checks and measures ``fn(*args)`` in eager, under stock, under this backend, and with each family in use off.

    ``tolerance`` bounds the relative error; the default follows the least precise type in the call. The last three
    keywords are ``torch.compile``'s. Tensors, modules and compiled functions are left as they were.
    """
    disabled = Settings.read(options or {}, FAMILIES).disabled
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance}")
    with Subject(fn, args, backward) as subject:
        bench = _Bench(subject, tolerance, dynamic, mode)
        # Inductor's own random numbers are not eager's.
        ours = {**({"fallback_random": True} if subject.state.is_random else {}), **(options or {})}
        stock = {name: value for name, value in ours.items() if not name.startswith(OPTION_PREFIX)}
        bench.warm_up(ours)
        contenders = [bench.eager(), bench.compiled("inductor", "inductor", stock)]
        with collecting_decisions() as decisions:
            contenders.append(bench.compiled(OURS, OURS, ours))
        in_use = {each.family for each in decisions if each.choice is not Choice.STOCK}
        for family in (name for name in FAMILIES if name in in_use):
            contenders.append(bench.compiled(f"without {family}", OURS, {**ours, "ext.disable": [*disabled, family]}))
    devices = sorted(map(str, subject.state.devices - {torch.device("cpu")})) or ["cpu"]
    counts = bench.counter.get_total_flops(), bench.counter.get_uncounted()
    return Comparison(not contenders[2].mismatch, contenders, devices, backward, bench.bytes, *counts)


class _Bench:
    def __init__(self, subject: Subject, tolerance: float | None, dynamic: bool | None, mode: str | None) -> None:
        self._subject = subject
        self._compile = functools.partial(subject.compiled, dynamic=dynamic, mode=mode)
        results, _ = usage.one_call(subject, subject.eager)
        self.bytes = _least_traffic(subject, results)
        want = verdict.Outcome.of(results, subject.state)
        # NumPy's arithmetic is not seen by the state's dispatch mode, but its types count just as much.
        array_types = float_types_of_arrays({**want.outputs, **want.changed})
        step = verdict.coarsest_step(subject.state.float_types | array_types, subject.state.devices)
        self._judge = functools.partial(verdict.judge, want=want, step=step, tolerance=tolerance)
        self.counter = FlopCounter(display=False)
        subject.state.restore()
        self.counter.mod_tracker = _NoModules()  # type: ignore[assignment]
        with self.counter:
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

    def eager(self) -> Contender:
        return self._measured("eager", self._subject.eager, [], is_compiled=False)

    def compiled(self, name: str, backend: str, options: Mapping[str, Any]) -> Contender:
        with (
            fresh_cache(),
            without_graph_caches(),
            self._compile(backend, options=options) as fn,
            watching_codegen() as graphs,
        ):
            try:
                return self._measured(name, fn, graphs, is_compiled=True)
            except Exception as error:  # Eager ran, so this is a finding, and the other contenders still count.
                return Contender(name, cause_of(error))

    def _measured(
        self, name: str, fn: Callable[..., Any], graphs: Sequence[GeneratedGraph], is_compiled: bool
    ) -> Contender:
        first_seconds = usage.one_call(self._subject, fn)[1]
        seconds = usage.median_seconds(self._subject, fn)
        # We judge a later call and not the first, since CUDA graphs take over only later.
        outcome = verdict.Outcome.of(usage.one_call(self._subject, fn)[0], self._subject.state)
        error, mismatch = self._judge(outcome)
        launches, peak_bytes, device_seconds = usage.profiled(self._subject, fn, graphs)
        compile_seconds = max(first_seconds - seconds, 0) if is_compiled else None
        rates = [
            amount / (device_seconds or seconds) or None for amount in (self.bytes, self.counter.get_total_flops())
        ]
        return Contender(name, mismatch, error, launches, compile_seconds, seconds, device_seconds, peak_bytes, *rates)


class _NoModules:
    """Stands in for the counter's module tracker, whose hooks ``autograd.grad`` rejects on leaf tensors."""

    parents = ("Global",)

    def __enter__(self) -> None:
        pass

    def __exit__(self) -> None:
        pass


def _least_traffic(subject: Subject, results: Results) -> int:
    """Counts the bytes of each tensor that the call reads, and of each that it returns or changes, once."""
    gradients = *results.argument_gradients, *results.parameter_gradients
    returned = [*results.outputs.values(), *gradients, *subject.state.written]
    written = {id(each): each.numel() * each.element_size() for each in returned if isinstance(each, Tensor)}
    return subject.state.bytes_read + sum(written.values())
