"""Leaves out stock's bounds check of an index that the kernel has just clamped, as it does each stand-in of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext._core.compat.single_objects import NODE_CODEGEN
from inductor_ext.codegen.common.target import target_of


def trust_clamps(node: BaseSchedulerNode) -> None:
    """Makes a Triton node write no bounds check for an index that it clamps into range.

    C++ keeps the check. Without it, stock's code for a scatter beside a gather uses a variable before declaring it.
    """
    if not isinstance(node, SchedulerNode) or node.is_template() or not node._body.indirect_vars:
        return
    if not target_of(node.group[0]).has_tile_kernels:
        return

    def codegen(stock: Callable[..., None], index_vars: Sequence[Sequence[sympy.Expr]]) -> None:
        with V.set_ops_handler(ClampHandler(V.get_ops_handler())):
            stock(index_vars)

    NODE_CODEGEN.put((node, "codegen"), codegen)


class ClampHandler(WrapperHandler):
    """Notes the bounds of each ``maximum(minimum(x, highest), lowest)``. Stock forgets them if ``x`` is loaded."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        # These hold what is known of each variable, under its name.
        self._numbers: dict[str, sympy.Expr] = {}
        self._highest: dict[str, sympy.Expr] = {}
        self._bounds: dict[str, tuple[sympy.Expr, sympy.Expr]] = {}

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super()._default(name, args, kwargs)
        if name in ("constant", "index_expr", "value_expr") and isinstance(args[0], (int, sympy.Expr)):
            self._numbers[str(result)] = args[0]
        elif name == "minimum" and str(args[1]) in self._numbers:
            self._highest[str(result)] = self._numbers[str(args[1])]
        elif name == "maximum" and str(args[0]) in self._highest and str(args[1]) in self._numbers:
            self._bounds[str(result)] = self._numbers[str(args[1])], self._highest[str(args[0])]
        return result

    def indirect_indexing(self, x: Any, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        if str(x) in self._bounds:
            (lowest, highest), sizes = self._bounds[str(x)], V.graph.sizevars
            is_low_enough = sizes.statically_known_lt(highest, size) and sizes.statically_known_lt(lowest, size)
            if is_low_enough and sizes.statically_known_geq(lowest, -size if wrap_neg else 0):
                return self._inner.indirect_indexing(x, size, False, not sizes.statically_known_geq(lowest, 0))
        return self._inner.indirect_indexing(x, size, check, wrap_neg)
