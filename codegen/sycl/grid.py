"""Places the work-items of a SYCL kernel on a grid of two axes, and writes the loops over a row."""

import contextlib
from typing import Any

import sympy
from torch._inductor.codegen.common import Kernel
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext.codegen.clike.grid import FAST, SLOW, Grid
from inductor_ext.codegen.clike.mapping import Mapping, Owner
from inductor_ext.codegen.clike.space import Space
from inductor_ext.codegen.common.target import WorkGroupTarget
from inductor_ext.codegen.sycl.dialect import SYCL, SyclIndexPrinter


class SyclGrid(Grid):
    dialect = SYCL

    def __init__(self, kernel: Kernel[Any], space: Space, mapping: Mapping, target: WorkGroupTarget) -> None:
        super().__init__(kernel, space, mapping, target)
        # The CPU compiler assumes that an int32 offset may wrap around, and then gathers where it could load a vector.
        self.needs_int64 = target.is_host
        self._printer = SyclIndexPrinter(lambda dividend: target.is_host and self._fits_int32(dividend))

    @property
    def items(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.ranges[SLOW], self.ranges[FAST] * self.mapping.lanes

    def may_skip_masked_load(self, index: sympy.Expr) -> bool:
        """Whether the driver may miscompile a masked load at ``index``, which it can if no lane's variable is in it."""
        of_lanes = self._axes[FAST] if self.mapping.lanes == 1 else list(self.space.loop_dims)[-1:]
        return self._target.is_host and not V.graph.sizevars.simplify_with_ranges(index, self.space.dims).has(*of_lanes)

    def place(self, code: IndentedBuffer) -> None:
        """Writes the position. All the work-items of a row past the end return at once, so none is left waiting."""
        owner = self.mapping.owner
        code.writeline("auto item = ext::this_item();")
        if owner is Owner.ITEM:
            positions = {SLOW: "item.get_global_id(0)", FAST: "item.get_global_id(1)"}
        else:
            code.writeline(f"auto group = item.{'get_sub_group' if owner is Owner.SUB_GROUP else 'get_group'}();")
            code.writeline("index_t lane = group.get_local_linear_id();")
            within = f" * {self.mapping.group[0]} + group.get_group_linear_id()" if owner is Owner.SUB_GROUP else ""
            positions = {SLOW: f"item.get_group(0){within}"}
        for (axis, position), step in zip(positions.items(), self.mapping.group):
            size = self.ranges[axis]
            if not self._axes[axis] and step == 1:
                continue
            code.writeline(f"index_t {axis} = {position};")
            limit = self.printed(size)
            if not (size / step).is_integer:
                code.writeline(f"if ({axis} >= {limit}) return;")
            self.unravel(code, axis, dict(zip(self._axes[axis], self._sizes(axis))))

    def repeat(self, code: IndentedBuffer, statements: IndentedBuffer) -> None:
        """Writes the loops over a row. The work-items that share the row share out the innermost loop."""
        dims = [(variable, self.printed(size)) for variable, size in self.space.loop_dims.items()]
        brackets = [(f"for (index_t {each} = 0; {each} < {size}; ++{each}) {{", "}") for each, size in dims]
        if self.mapping.lanes > 1:
            variable, size = dims[-1]
            body = f"[&](index_t {variable}, index_t trip) {{"
            # Only some lanes run the last iteration of the innermost loop. Without a barrier before the outer loop goes
            # on, Intel's CPU driver assumes that all lanes added equally many terms, and gets a variance's count wrong.
            # The barrier can go once every supported driver counts each lane's terms.
            rejoin = " sycl::group_barrier(item.get_sub_group());" if len(dims) > 1 else ""
            brackets[-1] = f"ext::share_out<{self.mapping.lanes}>(lane, {size}, {body}", "});" + rejoin
        with contextlib.ExitStack() as stack:
            for opening, closing in brackets or [("{", "}")]:
                code.writeline(opening)
                stack.callback(code.writeline, closing)
                stack.enter_context(code.indent())
            code.splice(statements)
