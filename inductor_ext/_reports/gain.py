"""Puts the timings of a comparison into one line that says whether the backend helps."""

from collections.abc import Mapping
from typing import NamedTuple


class Timing(NamedTuple):
    """The figures of a contender that gave eager's results."""

    seconds: float
    spread_seconds: float
    device_seconds: float | None


def is_within_noise(one: Timing, other: Timing) -> bool:
    return abs(one.seconds - other.seconds) <= one.spread_seconds + other.spread_seconds


def gain_in_words(ours: Timing, rival: Timing, rival_name: str) -> str:
    words = f"{rival.seconds / ours.seconds:.2f}x the speed of {rival_name}"
    if ours.device_seconds and rival.device_seconds:
        words += f" ({rival.device_seconds / ours.device_seconds:.2f}x on the device)"
    return words + ", but the noise exceeds that difference" * is_within_noise(ours, rival)


def families_in_words(ours: Timing, without: Mapping[str, Timing]) -> list[str]:
    """Says what share of the time each family saves, judged by the run that has only that family switched off."""
    noisy = [family for family, timing in without.items() if is_within_noise(ours, timing)]
    savings = {family: 1 - ours.seconds / timing.seconds for family, timing in without.items() if family not in noisy}
    ranked = sorted(savings.items(), key=lambda item: -item[1])
    clear = [f"{family} {'saves' if saving > 0 else 'costs'} {abs(saving):.0%}" for family, saving in ranked]
    return [", ".join(each) for each in (clear, noisy and [f"within noise: {', '.join(noisy)}"]) if each]
