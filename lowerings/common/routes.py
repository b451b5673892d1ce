"""Decides who computes an op, from one ordered table for each family, and records the reason."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch._inductor.virtualized import V

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.triton.tile.buffer import TileBuffer

# The reason for the portable form on every target other than Triton, once no C++ loop has applied.
GENERATED_LOOPS = "loops generated from Inductor IR suit this target, and can fuse with neighbouring ops"


class Route(NamedTuple):
    """One way to compute an op. Its functions get a *case*, which is an object that holds the op's operands."""

    choice: Choice
    reason: str  # Users read it. It may show attributes of the case, as in ``{case.dtype}``.
    when: Callable[[Any], object] = lambda case: True
    lower: Callable[[Any], Any] | None = None  # A route to ATen or to stock has nothing to lower.


def without_tile_kernels(lower: Callable[[Any], Any]) -> Route:
    """Returns the route to the portable form for the targets that cannot run a tile kernel."""
    return Route(Choice.INDUCTOR_IR, GENERATED_LOOPS, lambda case: not case.target.has_tile_kernels, lower)


class RouteTable:
    """The routes of a family, in one section for each class of case. The first route that applies is taken."""

    def __init__(self, sections: Mapping[type, Sequence[Route]]) -> None:
        self._sections = sections

    def first(self, case: object) -> Route | None:
        routes = next(routes for kind, routes in self._sections.items() if isinstance(case, kind))
        return next((route for route in routes if route.when(case)), None)

    def reason(self, case: object) -> str | None:
        """Returns the reason of the first route that applies, for the sections that only give ops away."""
        return route.reason.format(case=case) if (route := self.first(case)) else None

    def lower(self, case: object) -> Any:
        """Lowers the current node by the first route that applies, and records that route with its launch plans."""
        route, known = self.first(case), len(V.graph.operations)
        assert route and route.lower, "the last route of a section that lowers must apply to every case"
        result = route.lower(case)
        plans = [each.program.plan for each in V.graph.operations[known:] if isinstance(each, TileBuffer)]
        decide(route.choice, "; ".join([route.reason.format(case=case), *map(str, dict.fromkeys(filter(None, plans)))]))
        return result


def decide(choice: Choice, reason: str) -> None:
    """Records what the op that is being lowered becomes."""
    decisions.record_node(V.graph.current_node, choice, reason)
