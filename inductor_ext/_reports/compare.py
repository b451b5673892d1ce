"""``compare``: checks and measures one call in eager, under stock Inductor and under this backend."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import RenderableType

from inductor_ext._core.settings import OPTION_PREFIX, Settings
from inductor_ext._reports.contest import OURS, WITHOUT, Contender, Contest
from inductor_ext._reports.gain import verdict_line
from inductor_ext._reports.report import Report, number, plain, some_of, table
from inductor_ext._reports.subject import Subject, keyword_inputs
from inductor_ext.lowerings import FAMILIES

_ROOM_FOR_RATES = 110  # A screen with fewer columns gets the table without the rates.
_MOSTLY_IDLE = 0.7  # A device that works for less than this share of a call is waiting for the host.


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
    untouched_share: float | None  # This share of our time is spent outside the kernels that hold an op of ours.
    verdict: str

    def _parts(self, width: int) -> Iterator[RenderableType]:
        on_device, is_wide = any(each.device_seconds for each in self.contenders), width >= _ROOM_FOR_RATES
        headings = ["", "error", "launches", "compile s", "run ms", "spread", *["device ms"] * on_device, "peak MB"]
        rows = [
            [
                each.name + " (mismatch)" * bool(each.mismatch),
                "-" if each.error is None else f"{each.error:.1e}",
                number(each.launches),
                number(each.compile_seconds),
                number(each.seconds, 1e-3),
                f"±{(each.spread_seconds or 0) / each.seconds:.1%}" if each.seconds else "-",
                *[number(each.device_seconds, 1e-3)] * on_device,
                number(each.peak_bytes, 1e6),
                *[number(each.bytes_per_second, 1e9), number(each.flops_per_second, 1e9)] * is_wide,
            ]
            for each in self.contenders
        ]
        yield table([*headings, *["GB/s", "GFLOP/s"] * is_wide], rows)
        work = "Forward and backward" if self.backward else "Forward"
        yield plain(f"\n{work} on {', '.join(self.devices)}: {self.bytes:,} bytes and {self.flops:,} FLOPs.")
        if self.uncounted:
            yield plain(f"Uncounted ops: {some_of(list(self.uncounted))}")
        for each in self.contenders:
            if each.mismatch:
                yield plain(f"{each.name}: {each.mismatch}")
        ours = self.contenders[2]
        if ours.device_seconds and ours.seconds and (busy := ours.device_seconds / ours.seconds) < _MOSTLY_IDLE:
            yield plain(
                f"The device waits for the host {1 - busy:.0%} of the time. A larger batch or CUDA graphs help."
            )
        yield plain(f"\nVerdict: {self.verdict}")


def compare(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = False,
    tolerance: float | None = None,
    skip_families: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **inputs: Any,
) -> Comparison:
    """Checks and measures ``fn(*args, **inputs, **kwargs)`` in eager, under stock and under this backend.

    Unless ``skip_families`` is set, it also compiles once with each family in use switched off. ``tolerance`` bounds
    the relative error; the default follows the least precise type in the call. ``dynamic``, ``mode`` and ``options``
    are ``torch.compile``'s. An input with one of these names goes into ``kwargs``. Tensors, modules and compiled
    functions are left as they were.
    """
    disabled = Settings.read(options or {}, FAMILIES).disabled
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance}")
    with (
        Subject(fn, args, backward, keyword_inputs(inputs, kwargs)) as subject,
        Contest(subject, tolerance, dynamic, mode) as contest,
    ):
        # Inductor's own random numbers are not eager's.
        ours = {**({"fallback_random": True} if subject.state.is_random else {}), **(options or {})}
        stock = {name: value for name, value in ours.items() if not name.startswith(OPTION_PREFIX)}
        contest.warm_up(ours)
        contest.add_eager()
        contest.add_compiled("inductor", "inductor", stock)
        contest.add_compiled(OURS, OURS, ours)
        for family in [name for name in FAMILIES if name in contest.families_in_use and not skip_families]:
            contest.add_compiled(WITHOUT + family, OURS, {**ours, "ext.disable": [*disabled, family]})
        contenders = contest.timed()
    devices = sorted(map(str, subject.state.devices - {torch.device("cpu")})) or ["cpu"]
    counts = contest.bytes, contest.counter.get_total_flops(), contest.counter.get_uncounted()
    verdict = verdict_line(contenders, contest.untouched_share, bool(contest.families_in_use))
    return Comparison(
        not contenders[2].mismatch, contenders, devices, backward, *counts, contest.untouched_share, verdict
    )
