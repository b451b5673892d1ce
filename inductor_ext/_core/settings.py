"""The backend's own settings, from ``options=`` and the environment."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from inductor_ext._core.errors import SettingsError

OPTION_PREFIX = "ext."
VARIABLES = {
    "ext.disable": "INDUCTOR_EXT_DISABLE",
    "ext.asserts": "INDUCTOR_EXT_ASSERTS",
    "ext.target": "INDUCTOR_EXT_TARGET",
    "ext.device": "INDUCTOR_EXT_DEVICE",
    "ext.check": "INDUCTOR_EXT_CHECK",
}


@dataclass(frozen=True)
class Settings:
    """Everything that changes what we generate. Its ``repr`` is part of the cache key."""

    disabled: tuple[str, ...] = ()
    asserts: str = "trap"
    target: str = "auto"
    check: str = "off"
    device: str = ""

    @classmethod
    def read(cls, options: Mapping[str, Any], families: Collection[str]) -> "Settings":
        for name in options:
            if name.startswith(OPTION_PREFIX) and name not in VARIABLES:
                raise SettingsError(f"unknown option {name!r}; inductor-ext's options are {', '.join(VARIABLES)}")
        return cls(
            disabled=_parse_families(*_lookup("ext.disable", options), families),
            asserts=_parse_choice(*_lookup("ext.asserts", options), ("trap", "raise")),
            target=_parse_choice(*_lookup("ext.target", options), ("auto", "sycl", "vulkan")),
            check=_parse_choice(*_lookup("ext.check", options), ("off", "nan", "finite")),
            device=_parse_name(*_lookup("ext.device", options)),
        )

    def as_options(self) -> dict[str, Any]:
        """Returns the options from which ``read`` gives these settings again, whatever the environment holds."""
        return {
            "ext.disable": self.disabled,
            "ext.asserts": self.asserts,
            "ext.target": self.target,
            "ext.check": self.check,
            "ext.device": self.device,
        }

    @property
    def raises(self) -> bool:
        """Whether the user has asked for exceptions on a GPU too. A trap would hide the report of the first NaN."""
        return self.asserts == "raise" or self.check != "off"

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        outer = active_settings.set(self)
        try:
            yield
        finally:
            active_settings.reset(outer)


# These are the settings of the graph that is being compiled.
active_settings = ContextVar("inductor_ext settings", default=Settings())  # noqa: B039 (it is frozen)


def _lookup(option: str, options: Mapping[str, Any]) -> tuple[str, Any]:
    """Returns the name under which the user gave ``option``, and the value that is in force."""
    if options.get(option) is not None:
        return f"options[{option!r}]", options[option]
    return VARIABLES[option], os.environ.get(VARIABLES[option], "")


def wants_determinism() -> bool:
    """Whether the user has asked torch for results that are the same in every run."""
    return torch._inductor.config.deterministic or torch.are_deterministic_algorithms_enabled()


def _parse_choice(origin: str, value: Any, choices: Sequence[str]) -> str:
    """Returns the chosen word. An empty value chooses the first of ``choices``."""
    word = value.strip().lower() or choices[0] if isinstance(value, str) else None
    if word is None or word not in choices:
        raise SettingsError(f"{origin} must be one of {', '.join(choices)}, not {value!r}")
    return word


def _parse_name(origin: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"{origin} must be part of a device's name, not {value!r}")
    return value.strip()


def _parse_families(origin: str, value: Any, families: Collection[str]) -> tuple[str, ...]:
    parts = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise SettingsError(f"{origin} must be a string or a list of strings, not {value!r}")
    words = {word for part in parts for word in part.lower().replace(",", " ").split()}
    valid = [*families, "all"]
    if unknown := sorted(words.difference(valid)):
        raise SettingsError(f"{origin} holds the unknown word {unknown[0]!r}; valid words are {', '.join(valid)}")
    return tuple(sorted(families if "all" in words else words))
