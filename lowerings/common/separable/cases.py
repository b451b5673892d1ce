"""An op on separable windows, as the routes and the lowerings of its family see it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.folds import Fold, State
from inductor_ext.codegen.common.target import Target, target_of
from inductor_ext.codegen.common.windows import Window
from inductor_ext.codegen.triton.window.kernel import Finish
from inductor_ext.lowerings.common.graph_queries import all_readers_fuse
from inductor_ext.lowerings.common.ir_builders import Index, expression, in_compute_dtype, inlined
from inductor_ext.lowerings.common.layouts import traced_result


def as_it_is(state: State, index: Index) -> State:
    return state


@dataclass(frozen=True)
class Separable:
    name: str  # A tile kernel shows it in its source.
    x: ir.TensorBox  # This is the main operand, whose layout the result follows.
    sources: Sequence[ir.Pointwise]  # They give the state of each input. The first is computed from ``x``.
    windows: Mapping[int, Window]  # The dimensions that the op leaves as they are have no entry.
    fold: Fold
    dtypes: Sequence[torch.dtype]  # These are the types of the results.
    finish: Finish = as_it_is  # It may return more values than there are results.
    tables: Sequence[ir.Pointwise] = ()  # ``finish`` reads these.
    is_a_selection: bool = False  # It is true if each output is one of the inputs, as in a nearest resize.

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def result_size(self) -> list[sympy.Expr]:
        return [self.windows[dim].bins if dim in self.windows else size for dim, size in enumerate(self.x.get_size())]

    @property
    def taps(self) -> float:
        """How many taps a whole window has at most. It is infinite if that number is symbolic."""
        return math.prod(int(each.widest) if each.widest.is_number else math.inf for each in self.windows.values())

    @property
    def enlarges(self) -> bool:
        return math.prod(hint(each.bins) / max(hint(each.size), 1) for each in self.windows.values()) > 1

    @property
    def suits_its_consumers(self) -> bool:
        """Whether the kernels that read the result can compute it in place of a load.

        With symbolic sizes they should not, because they would divide by those sizes at every element.
        """
        return all(size.is_number for size in self.x.get_size()[1:]) and all_readers_fuse(V.graph.current_node)

    def loaded(self) -> list[ir.Pointwise]:
        """Returns the sources in the types in which the fold computes."""
        return [_cast(source, dtype) for source, dtype in zip(self.sources, self.fold.computed_dtypes)]

    def first_part(self, dims: Sequence[int]) -> "Separable":
        """Returns the op that folds ``dims`` alone. If others are left, its results are the state of the fold."""
        if len(dims) == len(self.windows):
            return self
        windows = {dim: self.windows[dim] for dim in dims}
        return replace(self, windows=windows, dtypes=self.fold.stored_dtypes, finish=as_it_is, tables=())

    def rest(self, dims: Sequence[int], state: Sequence[ir.TensorBox]) -> "Separable":
        """Returns the op that is left once ``dims`` have been folded into ``state``."""
        windows = {dim: window for dim, window in self.windows.items() if dim not in dims}
        return replace(self, x=state[0], sources=list(map(inlined, state)), windows=windows)


def _cast(source: ir.Pointwise, dtype: torch.dtype) -> ir.Pointwise:
    if source.dtype == dtype:
        return source

    def load(index: Index) -> Any:
        return ops.to_dtype(source.inner_fn(index), dtype, src_dtype=source.dtype)

    return expression(source, source.get_size(), load, dtype)


def scaled(x: ir.TensorBox, factor: Any) -> ir.Pointwise:
    """Returns ``x`` times ``factor(index)``, in the type in which kernels compute."""
    wide = in_compute_dtype(x)
    return expression(x, x.get_size(), lambda index: wide.inner_fn(index) * factor(index), wide.dtype)


def traced_result_size() -> list[sympy.Expr]:
    sizes = ir.convert_shape_to_inductor(traced_result().shape)
    return [V.graph.sizevars.simplify(sympy.sympify(size)) for size in sizes]


def is_half_on_a_cpu(x: Tensor) -> bool:
    """Triton on a CPU stands for a GPU, in the interpreter and in ``generated_code``, and so does not count."""
    target = target_of(x.device)
    return x.dtype in HALF_DTYPES and target.is_host and not target.has_tile_kernels
