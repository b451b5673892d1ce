"""Ops on separable windows as Inductor IR, for any code generator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.folds import State
from inductor_ext.codegen.common.patch import Line, Patch
from inductor_ext.codegen.common.windows.protocol import all_hold
from inductor_ext.lowerings.common.ir_builders import UNROLL_LIMIT, Index, expression, realized, reduce, tensor
from inductor_ext.lowerings.common.separable.cases import Separable
from inductor_ext.lowerings.common.winners import winner


def fold(case: Separable) -> list[ir.TensorBox]:
    """Spells small windows out in one expression. Larger ones are folded one axis at a time, through buffers."""
    if case.taps <= UNROLL_LIMIT:
        return _spelled_out(case)
    if len(case.windows) == 1:
        return _reduced(case)

    def growth(dim: int) -> float:
        return hint(case.windows[dim].bins) / max(hint(case.windows[dim].size), 1)

    first = max(case.windows) if case.fold.goes_inside_out else min(case.windows, key=growth)
    return fold(case.rest([first], list(map(realized, fold(case.first_part([first]))))))


def _read(case: Separable, index: Index, inside: Any) -> State:
    def load(source: ir.Pointwise, identity: float) -> Any:
        if inside is None:
            return source.inner_fn(index)
        return ops.masked(inside, lambda: source.inner_fn(index), identity)

    return case.fold.completed(list(map(load, case.loaded(), case.fold.identity)))


def _results(case: Separable, state_at: Callable[[Index], State]) -> list[ir.TensorBox]:
    def result(number: int, index: Index) -> Any:
        value, wide = case.finish(state_at(index), index)[number], case.fold.computed_dtypes[number]
        return value if wide == case.dtypes[number] else ops.to_dtype(value, case.dtypes[number], src_dtype=wide)

    return [
        tensor(expression(case.x, case.result_size, functools.partial(result, number), dtype))
        for number, dtype in enumerate(case.dtypes)
    ]


def _spelled_out(case: Separable) -> list[ir.TensorBox]:
    def state_at(index: Index) -> State:
        steps = {dim: list(map(sympy.Integer, range(window.widest))) for dim, window in case.windows.items()}
        found = {dim: [case.windows[dim].tap(sympy.sympify(index[dim]), step) for step in steps[dim]] for dim in steps}
        # The patch knows each tap by its step. The load finds the tap again, and applies its mask.
        lines = [
            Line(dim, [[tap._replace(position=step, inside=None) for step, tap in zip(steps[dim], found[dim])]])
            for dim in sorted(found, reverse=True)
        ]

        def load(place: Sequence[Any]) -> State:
            taps = {dim: found[dim][place[dim]] for dim in found}
            element = [taps[dim].position if dim in taps else each for dim, each in enumerate(index)]
            return _read(case, element, all_hold(tap.inside for tap in taps.values()))

        return Patch(case.fold, lines, load).result((0,) * len(index))

    return _results(case, state_at)


def _reduced(case: Separable) -> list[ir.TensorBox]:
    """Folds the one axis of ``case`` in a loop."""
    ((dim, window),) = case.windows.items()
    size, over = case.result_size, [window.widest]

    def term(part: int, index: Index, inner: Index) -> Any:
        tap = window.tap(sympy.sympify(index[dim]), sympy.sympify(inner[0]))
        state = _read(case, [*index[:dim], tap.position, *index[dim + 1 :]], tap.inside)
        return case.fold.add(None, state, dim, tap)[part]

    terms, dtypes = [functools.partial(term, part) for part in range(2)], case.fold.computed_dtypes
    if case.fold.reductions:
        kinds = case.fold.reductions[: len(case.dtypes)]
        state = [reduce(case.x, kind, dtype, size, over, each) for kind, dtype, each in zip(kinds, dtypes, terms)]
    else:
        case.x.realize()  # Both passes must see the same bits, and a fused producer need not give them.
        state = list(winner(case.loaded()[0], size, over, *terms, torch.int32))
    loaders = [each.make_loader() for each in state]
    return _results(
        case,
        lambda index: tuple(
            ops.to_dtype(load(index), dtype, src_dtype=each.get_dtype())
            for load, each, dtype in zip(loaders, state, dtypes)
        ),
    )
