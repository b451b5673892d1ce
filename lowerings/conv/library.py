"""Hands a dense conv1d to the vendor library with its channels last.

cuDNN computes in that layout. ATen gives it every conv1d as ``(B, C, L)``, so it transposes the input and the result in
kernels of their own. As a conv2d of one row, the call needs neither: the neighbouring kernels write and read the layout
as they go, and a stack of such layers keeps it throughout.
"""

import weakref
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._inductor import config, ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.target import VECTOR_BYTES, target_of
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.ir_builders import inlined, stored
from inductor_ext.lowerings.common.layouts import freeze_layout, is_channels_last, memory_order
from inductor_ext.lowerings.common.routes import decide

aten = torch.ops.aten

_REASON = "it is dense, so the library computes it, and gets its channels last so that it need not transpose them"
_PLAIN_PRODUCT = "it has one tap, so the library computes it as a matrix product, in the layout that the input has"
_SAVED_AS_IT_IS = "it is dense, and training saves its input and its result in eager's layout"
_IS_DIFFERENTIATED = "inductor_ext_is_differentiated"

_operands: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def suits_channels_last(x: Tensor, weight: Tensor, is_transposed: bool, groups: int) -> bool:
    """Whether the library would run this convolution on matrix units, and so would transpose its operands."""
    if x.dim() != 3 or is_transposed or groups != 1 or x.dtype not in HALF_DTYPES or not config.layout_optimization:
        return False
    vector = VECTOR_BYTES // x.dtype.itemsize
    fill_vectors = [channels % vector == 0 for channels in weight.shape[:2]]
    conditions = [x.shape[0] > 0, x.shape[2] > 1, weight.numel() > 0, *fill_vectors]
    return all(map(statically_known_true, conditions)) and target_of(x).library_prefers_channels_last


def _eager(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int) -> Tensor:
    return aten.convolution(x, weight, bias, [stride], [padding], [dilation], False, [0], 1)


def _lower(
    x: ir.TensorBox, weight: ir.TensorBox, bias: ir.TensorBox | None, stride: int, padding: int, dilation: int
) -> ir.TensorBox:
    convolution = stock.lowerings[aten.convolution.default]
    if weight.get_size()[2] == stride == 1 and padding == 0:
        freeze_layout(x)
        if not is_channels_last(x, 1):
            decide(Choice.ATEN, _PLAIN_PRODUCT)
            return convolution(x, weight, bias, [1], [0], [1], False, [0], 1)
    decide(Choice.ATEN, _REASON)
    geometry = [1, stride], [0, padding], [1, dilation], False, [0, 0], 1
    return stock.squeeze(convolution(_as_one_row(x), _as_one_row(weight), bias, *geometry), 2)


def is_operand(name: str) -> bool:
    """Whether the buffer ``name`` of the current graph has its channels last for the library's sake."""
    return name in _operands.get(V.graph, ())


def _as_one_row(x: ir.TensorBox) -> ir.TensorBox:
    """Returns ``x`` as a dense image with channels last and a height of one."""
    count, channels, length = x.get_size()
    if not ir.is_storage_and_layout(x):
        x = stored(inlined(x), memory_order(3, channels_last=True))
    dense = ir.ExternKernel.require_exact_strides(x, [length * channels, 1, channels])
    storage, layout = ir.as_storage_and_layout(dense)
    _operands.setdefault(V.graph, set()).add(storage.get_name())
    # ATen tells the layout from the strides, so even those of the dimensions with one element are spelled out.
    strides = [length * channels, sympy.S.One, length * channels, channels]
    view = ir.FixedLayout(layout.device, layout.dtype, [count, channels, sympy.S.One, length], strides, layout.offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))


library_conv1d = define_op(
    "library_conv1d(Tensor x, Tensor weight, Tensor? bias, SymInt stride, SymInt padding, SymInt dilation) -> Tensor",
    eager=_eager,
    fake=_eager,
    lowering=_lower,
)


def give_channels_last(graph: fx.Graph) -> None:
    """Turns the dense convolutions that suit it into our op. Freezing has folded norms into them by now."""
    for node in _convolutions(graph):
        x, weight, bias, stride, padding, dilation, is_transposed, _, groups = node.args
        if not suits_channels_last(x.meta["val"], weight.meta["val"], is_transposed, groups):
            continue
        if node.meta.get(_IS_DIFFERENTIATED):
            decisions.record(node.target, x.meta["val"], Choice.STOCK, _SAVED_AS_IT_IS, node)
        else:
            node.target, node.args = library_conv1d, (x, weight, bias, stride[0], padding[0], dilation[0])


def mark_differentiated(graph: fx.Graph) -> None:
    """Marks the convolutions of a joint graph that have a backward. Their layout would cost more than it saves."""
    for node in _convolutions(graph):
        if any(user.target is aten.convolution_backward.default for user in node.args[1].users):
            node.meta[_IS_DIFFERENTIATED] = True


def _convolutions(graph: fx.Graph) -> list[Any]:
    return graph.find_nodes(op="call_function", target=aten.convolution.default)
