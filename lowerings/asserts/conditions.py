"""Takes the condition of an assert apart into tests of single elements, which need no reduction."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor import lowering as stock
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.dtypes import FLOAT_DTYPES
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.graph_edits import call_beside

aten = torch.ops.aten

_NOT = (aten.logical_not.default, aten.bitwise_not.default)
_ANY = (aten.any.default, aten.any.dim, aten.any.dims)
# The result of these ops has the truth value under which they are listed only if both operands have it.
_BOTH = {
    True: (aten.logical_and.default, aten.bitwise_and.Tensor),
    False: (aten.logical_or.default, aten.bitwise_or.Tensor),
}


def elementwise(node: fx.Node, expected: bool) -> Iterator[tuple[fx.Node, bool]]:
    """Rewrites the test that ``node`` is all ``expected`` as tests of the elements of the tensors that it comes from.

    It yields each of those tensors with the truth value that all of its elements must have. ``all(x)`` arrives as ``not
    any(not x)``. A node with other users is computed anyway, so it is left whole.
    """
    operands = node.all_input_nodes
    is_logic = len(node.users) == 1 and node.meta["val"].dtype == torch.bool
    is_single = statically_known_true(node.meta["val"].numel() == 1)
    if is_logic and node.target in _ANY and not expected and not operands[0].meta["val"].is_complex():
        yield from elementwise(operands[0], False)
    elif is_logic and node.target in _NOT and operands[0].meta["val"].dtype == torch.bool:
        yield from elementwise(operands[0], not expected)
    elif is_logic and is_single and node.target in _BOTH[expected] and all(_is_like(each, node) for each in operands):
        for operand in operands:
            yield from elementwise(operand, expected)
    elif expected and (tested := _tested_for_finiteness(node)):
        yield call_beside(node, nan_unless_finite, tested), False
    else:
        yield node, expected


def _tested_for_finiteness(node: Any) -> fx.Node | None:
    """Returns ``x`` if ``node`` is ``isfinite(x)``, which arrives as ``(x == x) * (abs(x) != inf)``."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    same, bounded = node.args
    if (same.target, bounded.target) != (aten.eq.Tensor, aten.ne.Scalar) or bounded.args[1] != math.inf:
        return None
    x, magnitude = same.args[0], bounded.args[0]
    matches = same.args[1] is x and magnitude.target is aten.abs.default and magnitude.args[0] is x
    return x if matches and x.meta["val"].dtype in FLOAT_DTYPES else None


def _is_like(operand: fx.Node, node: fx.Node) -> bool:
    return operand.meta["val"].dtype == torch.bool and operand.meta["val"].device == node.meta["val"].device


nan_unless_finite = define_op(
    "nan_unless_finite(Tensor x) -> Tensor",
    eager=lambda x: x * 0,
    fake=torch.clone,
    lowering=lambda x: stock.mul(x, 0.0),
    tags=(torch.Tag.pointwise,),
)
