"""Pooling kernels that serve several pools of one input."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy

from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.triton.pool.kernels import Element, Pool
from inductor_ext.codegen.triton.tile.kernel import TileKernel, all_of
from inductor_ext.codegen.triton.tile.loads import Padding


def pieces(axes: Sequence[Axis]) -> list[tuple[bool, ...]]:
    """Lists the pieces of a window. Along each uneven axis, a piece is the first element (true) or the rest (false).

    The first element is kept apart because the previous bin may hold it too.
    """
    return list(itertools.product(*([False] if axis.is_even else [False, True] for axis in axes)))


class PieceSums(Pool):
    """Gives the mean of each window, and then the sum of each of its ``pieces``, for larger windows to add up."""

    name = "adaptive_avg_pool in pieces"

    def begin(self, k: TileKernel) -> None:
        self._totals = {
            piece: k.let("piece", f"tl.zeros({self.tile}, {self.accumulator})") for piece in pieces(self.axes)
        }

    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        for element in elements:
            value = element.padded(k, self.identity)
            for piece, total in self._totals.items():
                if all(depth for depth, is_head in zip(element.depths, piece) if is_head):
                    tests = [
                        k.condition("within", f"{depth} {'==' if is_head else '!='} 0")
                        for axis, depth, is_head in zip(self.axes, element.depths, piece)
                        if depth and not axis.is_even
                    ]
                    k.add_where(all_of(*tests), total, value)

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        totals = map(Padding(member, self.identity).applied, self._totals.values())
        sums = [k.let("added", f"tl.sum({total}, 1, keep_dims=True)") for total in totals]
        return [k.let("mean", f"({' + '.join(sums)}) / ({k.text(area)})"), *sums]


class Together(Pool):
    """Computes an average and a maximum over the same windows in one pass."""

    def __init__(self, members: Sequence[Pool], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = " and ".join(member.name for member in members)
        self.helpers = "".join(member.helpers for member in members)
        self._members = members

    def begin(self, k: TileKernel) -> None:
        for each in self._members:
            each.begin(k)

    def accumulate(self, k: TileKernel, elements: Sequence[Element]) -> None:
        for each in self._members:
            each.accumulate(k, elements)

    def finish(self, k: TileKernel, member: str | None, origin: sympy.Expr, area: sympy.Expr) -> list[str]:
        return [result for each in self._members for result in each.finish(k, member, origin, area)]
