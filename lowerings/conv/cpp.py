"""Lowers a depthwise filter to the C++ loop in ``codegen/cpp/conv.hpp``."""

from torch._inductor import ir

from inductor_ext.codegen.cpp.loop_buffer import Loop, launch_loop
from inductor_ext.lowerings.conv.cases import Forward


def convolution(case: Forward) -> ir.TensorBox:
    conv = case.conv
    function = f"Depthwise<{conv.taps}, {conv.stride}, {conv.left}, {conv.dilation}>::convolve"
    loop = Loop(["conv.hpp"], function, (*case.x.get_size(), case.size[2]))
    return launch_loop(loop, case.operands, case.size, range(3), [case.dtype])[0]
