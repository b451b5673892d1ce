"""Lowers a depthwise filter to the C++ loop of ``codegen/cpp``, where the portable form would copy or mask."""

from collections.abc import Sequence

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._filter import Filter
from inductor_ext.codegen.cpp.loop_buffer import Loop, is_worth_a_loop, launch
from inductor_ext.codegen.target import hint
from inductor_ext.lowerings import conv_portable, neighbours
from inductor_ext.lowerings.ir_helpers import inlined

_WIDEST_STRIDE = 64  # the loop shuffles twice as many vectors, on the stack
_LONGEST_FILTER = 1 << 14  # its weights are on the stack too
_SHORT_ROW = 256


def reason(x: ir.TensorBox, conv: Filter) -> str | None:
    """Why the loop is worth the fusions that it costs, if it is."""
    is_depthwise = conv.group_inputs == conv.group_outputs == 1
    if not is_depthwise or conv.stride > _WIDEST_STRIDE or not is_worth_a_loop(x.get_device_or_error(), x.get_size()):
        return None
    if conv.taps > _LONGEST_FILTER or not conv_portable.is_compact(x, conv):
        return None
    if conv.stride > 1:
        return "it takes the stride in vectors, where Inductor's loads are scalar"
    is_staged, is_short = conv_portable.is_staged(inlined(x), conv), hint(x.get_size()[2]) < _SHORT_ROW
    if is_staged and is_short and conv.left > 0:
        return "the rows are short, and Inductor's loads are scalar at their padded ends"
    is_alone = neighbours.operation_count(x) == 0 and not neighbours.all_readers_fuse(V.graph.current_node)
    if is_alone and (is_staged or (conv.left > 0 and not is_short)):
        return "it pads the input within the cache, and there is nothing to fuse"
    return None


def convolution(
    x: ir.TensorBox, weight: ir.TensorBox, bias: ir.TensorBox | None, size: Sequence[sympy.Expr], conv: Filter
) -> ir.TensorBox:
    function = f"Depthwise<{conv.taps}, {conv.stride}, {conv.left}, {conv.dilation}>::convolve"
    operands = [each for each in (x, weight, bias) if each is not None]
    return launch(Loop(["conv.hpp"], function, (*x.get_size(), size[2])), operands, size, range(3), [x.get_dtype()])[0]
