"""Writes the statements that use the accumulators of ``prelude.wgsl``.

A minimum is found as the maximum in the reversed order, and a float's position by its rank as an integer.
"""

from collections.abc import Iterator

import torch

from inductor_ext.codegen.clike.body import Accumulator
from inductor_ext.codegen.vulkan.dialect import STORED_TYPES, WGSL, wrapped


def accumulation(accumulator: Accumulator, terms: list[str]) -> tuple[str, str]:
    """Returns the declaration of an accumulator, and the statement that adds ``terms`` to it."""
    name, kind, struct = accumulator.name, accumulator.kind, _struct_of(accumulator)
    term, *others = terms
    if accumulator.dtype == torch.bool:
        term = f"i32({term})"
    if kind.endswith("Min"):
        term = _reversed(term, accumulator.dtype)
    if kind.startswith("Arg") and accumulator.dtype.is_floating_point:
        term = f"rank_of({term})"
    arguments = ", ".join([term, *(others or ["0.0", "1.0"] * (kind == "Welford"))])
    return f"var {name} = empty_{struct}();", f"{name} = join_{struct}({name}, one_{struct}({arguments}));"


def merges(accumulator: Accumulator, lanes: int, apart: int) -> Iterator[str]:
    """Yields the steps that join the accumulators of ``lanes`` work-items, whose numbers lie ``apart``."""
    while lanes > 1:
        count = min(lanes, 4)
        yield f"{accumulator.name} = merged_{_struct_of(accumulator)}({accumulator.name}, item, {apart}u, {count}u);"
        apart, lanes = apart * count, lanes // count


def result(accumulator: Accumulator, part: str) -> str:
    name, dtype = accumulator.name, accumulator.dtype
    if part == "position":
        return WGSL.converted(f"{name}.position", "i64")
    text = f"largest_of({name})" if _struct_of(accumulator) == "Max_f32" else f"{name}.{part}"
    text = _reversed(text, dtype) if accumulator.kind == "Min" else text
    return f"({text} != 0)" if dtype == torch.bool else wrapped(text, dtype)


def _struct_of(accumulator: Accumulator) -> str:
    kind, dtype = accumulator.kind.replace("Min", "Max"), accumulator.dtype
    return f"{kind}_{'i32' if kind == 'ArgMax' and dtype.is_floating_point else STORED_TYPES[dtype]}"


def _reversed(text: str, dtype: torch.dtype) -> str:
    return f"negated({text})" if dtype.is_floating_point else f"(~{text})"
