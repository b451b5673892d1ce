"""What a FLOP formula takes and returns.

A formula takes an op's arguments by name, with shapes for tensors, so a trace serves as well as a run. A multiply-add
is two FLOPs. As in torch's counter, biases and fused activations are left out.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Cost(NamedTuple):
    flops: int
    written: int  # The results have this many elements.
    indices: int = 0  # The op also writes this many int64 indices.


Arguments = Mapping[str, Any]
# A formula returns None for a call that it does not cover.
Formula = Callable[[Arguments], Cost | None]


def named(args: Arguments, *spellings: str) -> Any:
    """Returns the argument that has one of these names, since the entry points of one op name it differently."""
    for name in spellings:
        if name in args:
            return args[name]
    raise KeyError(spellings[0])


def for_each(formula: Formula, names: str) -> dict[str, Formula]:
    """Gives ``formula`` to each op in ``names``. A name without a namespace is ATen's."""
    return {name if "::" in name else f"aten::{name}": formula for name in names.split()}
