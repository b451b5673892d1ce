"""Lowers pools and their gradients to the C++ loops of ``codegen/cpp``, which take dense operands."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product

from inductor_ext._bins import Axis
from inductor_ext.codegen.cpp.loop_buffer import Loop, launch
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.ir_helpers import memory_order


def has_channels_last(x: ir.TensorBox, rank: int) -> bool:
    return len(x.get_size()) > rank and neighbours.memory_strides(x)[-rank - 1] == 1


def forward(x: ir.TensorBox, axes: Sequence[Axis], fold: str) -> Sequence[ir.TensorBox]:
    """``fold`` names a value of ``Fold`` in ``pool.hpp``."""
    size = [*x.get_size()[: -len(axes)], *(axis.bins for axis in axes)]
    if fold == "average" and all(axis.bins == 1 for axis in axes):  # one long row, which the loop sums in pieces
        plane = sympy_product([axis.size for axis in axes])
        axes = [*[Axis(sympy.S.One, sympy.S.One)] * (len(axes) - 1), Axis(plane, sympy.S.One)]
    loop, order = _loop("pool.hpp", f"pool<Fold::{fold}>", size, axes, has_channels_last(x, len(axes)))
    return launch(loop, [x], size, order, [x.get_dtype(), *[torch.int64] * (fold == "maximum_with_indices")])


def backward(function: str, inputs: Sequence[ir.TensorBox], axes: Sequence[Axis], channels_last: bool) -> ir.TensorBox:
    size = [*inputs[0].get_size()[: -len(axes)], *(axis.size for axis in axes)]
    loop, order = _loop("pool_backward.hpp", function, size, axes, channels_last)
    return launch(loop, inputs, size, order, [inputs[0].get_dtype()])[0]


def _loop(
    header: str, function: str, size: Sequence[sympy.Expr], axes: Sequence[Axis], channels_last: bool
) -> tuple[Loop, list[int]]:
    """The loop, and the order of its operands' dimensions."""
    outer = list(size[: -len(axes)])
    channels = outer.pop() if channels_last else sympy.S.One
    order = memory_order(len(size), channels_last, channel_dim=len(outer))
    volume = [(1, 1), (1, 1), *((axis.size, axis.bins) for axis in axes)][-3:]
    return Loop(("bins.hpp", header), function, (sympy_product(outer), *volume, channels)), order
