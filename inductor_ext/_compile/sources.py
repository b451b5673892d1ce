"""Prepares Dynamo's graph, which is the last one that knows the user's lines and names."""

import functools
import hashlib
from dataclasses import dataclass, field

from torch import fx

from inductor_ext._core.blame import users_place
from inductor_ext._core.nodes import graph_modules
from inductor_ext._core.settings import Settings
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.first_nan.origins import Origins


@dataclass(frozen=True)
class Sources:
    """What generated messages take from the user's source files. No key of stock's covers lines or variables' names."""

    places: tuple[str, ...] = ()
    origins: Origins = field(default_factory=Origins)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()


def prepare(graph: fx.GraphModule, settings: Settings) -> Sources:
    """Lets the families change Dynamo's graph, and returns what our messages may say about that graph."""
    enabled = [family for name, family in FAMILIES.items() if name not in settings.disabled]
    for family in enabled:
        if family.prepare:
            family.prepare(graph)
    calls = [node for module in graph_modules(graph) for node in module.graph.nodes if node.op.startswith("call")]
    shown = [node for node in calls if any(family.shows_line(node) for family in enabled)]
    places = tuple(users_place(node.stack_trace) for node in shown)
    return Sources(places, Origins() if settings.check == "off" else Origins.stamp(graph))
