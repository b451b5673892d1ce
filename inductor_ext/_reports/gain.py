"""Puts the timings of a comparison into one line that says whether the backend helps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inductor_ext._reports.contest import OURS, WITHOUT, Contender


class _Timing(NamedTuple):
    """The times of a contender that ran. One that raised has none."""

    seconds: float
    spread_seconds: float
    device_seconds: float | None


def verdict_line(contenders: Sequence[Contender], untouched_share: float | None, has_our_ops: bool) -> str:
    """Says what we gain over stock, what each family contributes, and what share of the time we cannot touch."""
    if any(each.mismatch for each in contenders if each.name == OURS):
        return f"{OURS} does not give eager's results, so its speed does not count."
    timings = {
        each.name: _Timing(each.seconds, each.spread_seconds or 0, each.device_seconds)
        for each in contenders
        if each.seconds
    }
    ours = timings[OURS]
    if "inductor" in timings:
        parts = [_gain(ours, timings["inductor"], "stock")]
    else:
        parts = [_gain(ours, timings["eager"], "eager"), "stock fails"]
    without = {name.removeprefix(WITHOUT): each for name, each in timings.items() if name.startswith(WITHOUT)}
    if untouched_share is None:
        return "; ".join([*parts, *_contributions(ours, without)]) + "."
    parts += _contributions(ours, without) if has_our_ops else ["no op of ours is in use"]
    time = "device time" if ours.device_seconds else "time"
    return "; ".join([*parts, f"we cannot touch {untouched_share:.0%} of the {time}."])


def _is_within_noise(one: _Timing, other: _Timing) -> bool:
    return abs(one.seconds - other.seconds) <= one.spread_seconds + other.spread_seconds


def _gain(ours: _Timing, rival: _Timing, rival_name: str) -> str:
    words = f"{rival.seconds / ours.seconds:.2f}x the speed of {rival_name}"
    if ours.device_seconds and rival.device_seconds:
        words += f" ({rival.device_seconds / ours.device_seconds:.2f}x on the device)"
    return words + ", but the noise exceeds that difference" * _is_within_noise(ours, rival)


def _contributions(ours: _Timing, without: Mapping[str, _Timing]) -> list[str]:
    """Says what share of the time each family saves, judged by the run that has only that family switched off."""
    noisy = [family for family, timing in without.items() if _is_within_noise(ours, timing)]
    savings = {family: 1 - ours.seconds / timing.seconds for family, timing in without.items() if family not in noisy}
    ranked = sorted(savings.items(), key=lambda item: -item[1])
    clear = ", ".join(f"{family} {'saves' if saving > 0 else 'costs'} {abs(saving):.0%}" for family, saving in ranked)
    parts = [clear] if clear else []
    if noisy:
        parts.append(f"within noise: {', '.join(noisy)}")
    return parts
