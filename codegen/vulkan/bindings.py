"""The buffers that one shader binds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.vulkan.dialect import STORED_TYPES
from inductor_ext.codegen.vulkan.homes import home_of, homes_bound, homes_written


def element_type(home: str, width: int) -> str:
    """Returns the WGSL type that holds ``width`` neighbouring elements of a home."""
    scalar = STORED_TYPES[V.graph.get_dtype(home)]
    return {1: scalar, 4: f"vec4<{scalar}>", 8: "vec4<u32>"}[width]


class Binding(NamedTuple):
    variable: str
    home: str
    width: int  # This many elements of the tensor form one element of the array.

    @property
    def element(self) -> str:
        return element_type(self.home, self.width)


class Bindings:
    """Names the bound homes. One can be bound twice: as an array of its elements, and as an array of vectors."""

    def __init__(self, nodes: Sequence[SchedulerNode], most: int) -> None:
        self._numbers: dict[str, int] = {}
        self._bindings: dict[tuple[str, int], Binding] = {}
        own = {name for node in nodes for name in node.get_buffer_names()}
        given = {home_of(dep.name) for node in nodes for dep in node.read_writes.reads if dep.name not in own}
        self._written = set().union(*map(homes_written, nodes))
        used = set().union(*map(homes_bound, nodes))
        # The driver assumes that two bindings do not overlap, so a home that is read and overwritten gets only one.
        self._scalar_only = given & self._written if 2 * len(used) <= most else used

    def has_vectors(self, home: str) -> bool:
        return home not in self._scalar_only

    def variable(self, home: str, width: int = 1) -> str:
        variable = f"{'vectors' if width > 1 else 'elements'}{self._numbers.setdefault(home, len(self._numbers))}"
        return self._bindings.setdefault((home, width), Binding(variable, home, width)).variable

    def is_written(self, binding: Binding) -> bool:
        return binding.home in self._written

    def used_in(self, source: str) -> list[Binding]:
        """Returns the bindings that ``source`` mentions. The other buffers turned out never to leave the shader."""
        words = set(re.findall(r"\w+", source))
        return [each for each in self._bindings.values() if each.variable in words]
