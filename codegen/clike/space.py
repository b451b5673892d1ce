"""Finds the loops that all the nodes of one kernel can share."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import sympy
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_dot, sympy_index_symbol, sympy_product
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import ModularIndexing


@functools.lru_cache(4096)
def _factored(size: sympy.Expr) -> sympy.Expr:
    """Gives equal products the same form. Sympy multiplies out ``2*(s + 1)``, and then does not see its factors."""
    return size if size.is_number else sympy.factor(size)


def product(sizes: Iterable[sympy.Expr]) -> sympy.Expr:
    return _factored(V.graph.sizevars.simplify(sympy_product(sizes)))


def members(node: BaseSchedulerNode) -> list[SchedulerNode]:
    return [each for each in node.get_nodes() if isinstance(each, SchedulerNode)]


def _lead(nodes: Iterable[SchedulerNode]) -> SchedulerNode:
    return max(nodes, key=lambda node: (node.is_reduction(), sum(map(len, node.get_ranges()))))


def extent(nodes: Iterable[SchedulerNode]) -> tuple[sympy.Expr, sympy.Expr]:
    """Returns the number of rows, and the number of elements that each row reduces."""
    rows, length = map(product, _lead(nodes).get_ranges())
    return rows, length


def follow_softmax(node: SchedulerNode) -> None:
    """Reorders the loops of ``node`` to match those of a safe softmax that it reads, so that the two can fuse."""
    body = node._body
    for entry in body.memory_usage[MemoryUsageType.LOAD] if not node.is_reduction() else ():
        producer = getattr(node.scheduler.name_to_buf.get(entry.buffer_name or ""), "defining_op", None)
        if not isinstance(producer, SchedulerNode) or not producer.is_reduction():
            continue
        is_softmax = any("safe_softmax" in str(each.target) for each in getattr(producer.node, "origins", ()))
        read = body.indexing_exprs[entry.index_name]
        order = sorted(range(len(body.iter_vars)), key=lambda dim: not read.has(body.iter_vars[dim]))
        if is_softmax and order != sorted(order) and extent([node])[0] == product(extent([producer])):
            node.apply_new_loop_order(order)
            node.refresh_dependencies(normalize=True, need_clear_tiling_cache=True)
            return


def _strides(sizes: Sequence[sympy.Expr], unit: sympy.Expr = sympy.S.One) -> list[sympy.Expr]:
    """Returns the product of all the sizes, followed by the stride of each dimension."""
    return [product([*sizes[dim:], unit]) for dim in range(len(sizes) + 1)]


def _divides(a: sympy.Expr, b: sympy.Expr) -> bool:
    return bool(_factored(b / a).is_integer)


class Space:
    """The iteration space of a kernel: its rows, and the elements that each row reduces.

    Both are cut into as many dimensions as the kernel's nodes tell apart. The nodes agree on the flat position of each
    element. A node that has one element for each row runs outside the loops over a row.
    """

    def __init__(self, nodes: Sequence[SchedulerNode]) -> None:
        self.rows, self.length = extent(nodes)
        self.reduces = _lead(nodes).is_reduction()
        cuts = list(dict.fromkeys(self._strides_of(_lead(nodes))))
        for cut in itertools.chain.from_iterable(map(self._strides_of, nodes)):
            if cut not in cuts and all(_divides(cut, each) or _divides(each, cut) for each in cuts):
                cuts.insert(sum(_divides(cut, each) for each in cuts), cut)
        self._cuts = cuts
        sizes = [_factored(outer / inner) for outer, inner in itertools.pairwise(cuts)]
        count = cuts.index(self.length)
        self.row_dims = {sympy_index_symbol(f"x{dim}"): size for dim, size in enumerate(sizes[:count])}
        self.loop_dims = {sympy_index_symbol(f"r0_{dim}"): size for dim, size in enumerate(sizes[count:])}
        self.dims = self.row_dims | self.loop_dims

    def is_in_loop(self, node: SchedulerNode) -> bool:
        return self.reduces and (node.is_reduction() or extent([node])[0] != self.rows)

    def _strides_of(self, node: SchedulerNode) -> list[sympy.Expr]:
        sizes = [size for part in node.get_ranges() for size in part]
        return _strides(sizes, sympy.S.One if self.is_in_loop(node) else self.length)

    def _between(self, outer: sympy.Expr, inner: sympy.Expr) -> sympy.Expr:
        variables, strides = list(self.dims), self._cuts[1:]
        if outer in self._cuts and inner in self._cuts:
            span = slice(self._cuts.index(outer), self._cuts.index(inner))
            return sympy_dot(variables[span], [_factored(stride / inner) for stride in strides[span]])
        size = _factored(outer / inner)
        if _divides(self.length, inner):  # The value may be needed outside the loops over a row.
            return ModularIndexing(self._between(self._cuts[0], self.length), _factored(inner / self.length), size)
        return ModularIndexing(sympy_dot(variables, strides), inner, size)

    def indices(self, node: SchedulerNode) -> list[list[sympy.Expr]]:
        """Returns the values of the node's own pointwise variables and reduction variables."""
        values = list(itertools.starmap(self._between, itertools.pairwise(self._strides_of(node))))
        count = len(node.get_ranges()[0])
        return [values[:count], values[count:]]

    @property
    def position_in_row(self) -> sympy.Expr:
        return self._between(self.length, sympy.S.One)
