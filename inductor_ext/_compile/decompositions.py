"""The table of decompositions that hands the ATen ops of each enabled family to that family."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.traceback import get_current_meta

from inductor_ext._core import decisions
from inductor_ext._core.blame import blaming
from inductor_ext._core.decisions import FAMILY_IS_DISABLED, Choice
from inductor_ext._core.families import claimed_by
from inductor_ext._core.settings import Settings
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, TraceAgain


class DecompositionTable(dict[Any, Callable[..., Any]]):
    """Stock's table of decompositions, in which the ATen ops of the enabled families become ours."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(select_decomp_table())
        self._settings = settings
        for name, family in FAMILIES.items():
            for op in family.decompositions:
                self[op] = functools.partial(_decompose, op, name, name in settings.disabled, self.get(op))

    def __reduce__(self) -> tuple[Any, ...]:
        # The FX graph cache pickles the table into its key, and would turn itself off on meeting the functions in it.
        return type(self), (self._settings,)


def _decompose(op: Any, name: str, is_disabled: bool, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = LEAVE_TO_STOCK
    if FAMILIES[name].claims(*args):
        with claimed_by(name):
            if is_disabled:
                decisions.record(op, next(filter(torch.is_tensor, args)), Choice.STOCK, FAMILY_IS_DISABLED)
            else:
                with blaming(op, get_current_meta().get("stack_trace")):
                    result = FAMILIES[name].decompositions[op](*args, **kwargs)
    if result is LEAVE_TO_STOCK:
        return stock(*args, **kwargs) if stock else NotImplemented
    return result.trace() if isinstance(result, TraceAgain) else result
