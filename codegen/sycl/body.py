"""Writes the statements in which SYCL differs from the other dialect: memory accesses, checks and accumulators."""

import sympy
import torch
from torch._inductor.codegen.common import DeferredLine
from torch._inductor.virtualized import V

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext.codegen.clike.body import Accumulator, Body, Branch
from inductor_ext.codegen.clike.dialect import Value
from inductor_ext.codegen.sycl.dialect import SYCL, TYPES
from inductor_ext.codegen.sycl.grid import SyclGrid


class SyclBody(Body):
    """After a failed check, a work-item's variable ``ok`` is false, and it touches no more memory."""

    dialect = SYCL
    _grid: SyclGrid

    def _read(self, name: str, index: sympy.Expr) -> str:
        stored = V.graph.get_dtype(name)
        element = f"{self._kernel.args.input(name)}[{self._grid.text(index)}]"
        if isinstance(self._blocks[-1], Branch) and self._grid.may_skip_masked_load(index):
            element = f"ext::load_in_each_lane({element})"
        text = SYCL.cast(Value(element, stored), compute_dtype(stored))
        return f"ok ? {text} : 0" if self.errors else text

    def _write(self, name: str, index: sympy.Expr, value: Value, is_atomic: bool) -> None:
        target = f"{self._kernel.args.output(name)}[{self._grid.text(index)}]"
        line = f"ext::atomically({target}) += {value};" if is_atomic else f"{target} = {value};"
        conditions = ["ok"] * bool(self.errors) + ["lane == 0"] * self.is_once_per_row
        self.code.writeline(DeferredLine(name, f"if ({' && '.join(conditions)}) {line}" if conditions else line))

    def _fail_unless(self, condition: str, code: int) -> None:
        self.code.writeline(f"ok &= ext::require({condition}, error, {code});")

    def _array(self, name: str, dtype: torch.dtype, length: int) -> str:
        return f"{TYPES[dtype]} {name}[{length}];"

    def _barrier(self) -> str:
        return "sycl::group_barrier(group);"

    def _accumulation(self, accumulator: Accumulator, terms: list[str]) -> tuple[str, str]:
        parameters = TYPES[accumulator.dtype] + ", index_t" * accumulator.kind.startswith("Arg")
        name = accumulator.name
        return f"ext::{accumulator.kind}<{parameters}> {name};", f"{name}.add({', '.join(terms)});"

    def _merge(self, accumulator: Accumulator) -> None:
        self.code.writeline(f"{accumulator.name}.merge(group);")

    def _result(self, accumulator: Accumulator, part: str) -> str:
        text = f"{accumulator.name}.{part}{'()' * (accumulator.kind == 'Welford')}"
        return f"int64_t({text})" if part == "position" else text
