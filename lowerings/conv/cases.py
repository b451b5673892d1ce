"""The facts about a conv1d that its routes ask for. The limits follow the timings in ``docs/performance.md``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.codegen.common.arithmetic import hint, traced_hint
from inductor_ext.codegen.common.target import VECTOR_BYTES, Target, target_of
from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.codegen.triton.conv.plan import MATRIX_SIDE, SHARING_CHANNELS, SHORT_FILTER, UNROLLED_TAPS
from inductor_ext.lowerings.common.convolutions import TracedCall
from inductor_ext.lowerings.common.graph_queries import all_readers_fuse, leaves_with_unit_stride
from inductor_ext.lowerings.common.ir_builders import Index, expression
from inductor_ext.lowerings.common.layouts import is_channels_last, is_flat_in_vectors
from inductor_ext.lowerings.common.producers import operation_count

_MOST_DIRECT_TERMS = 64  # With more products for each output, matrix instructions beat plain multiply-adds.
# In float32 on a GPU, the library is faster above the first number of terms, if a group has the second of outputs.
_MOST_TERMS_IF_WIDE, _WIDE_GROUP = 48, 32

# On a CPU, oneDNN is ahead only on an input with at least this many elements and channels.
_ONEDNN_ELEMENTS, _ONEDNN_CHANNELS = 1 << 17, 32
_MOST_ONEDNN_PADDING = 4  # With more padding, oneDNN takes ten times as long.
# For each instruction set, these are the types in which oneDNN is fast, with the row length from which we are faster.
_ONEDNN_ROWS: dict[str | None, dict[torch.dtype, int]] = {
    "AVX2": {torch.float32: 8},
    "AVX512": {torch.float32: 12, torch.bfloat16: 32},
}

_WIDEST_LOOP_STRIDE = 64  # Our C++ loop keeps twice this many vectors on the stack to shuffle them.
_LONGEST_LOOP_FILTER = 1 << 14  # It keeps the weights on the stack too.
_SHORT_ROW = 256  # In a shorter row, the padded ends take much of the time.
_SHORT_PADDING = 64  # This many elements of padding are cheap, however short the row is.


def is_narrow(conv: Filter) -> bool:
    """Whether plain multiply-adds beat the library's backward. They use full float32, whatever the TF32 settings."""
    if conv.group_inputs == 1 and conv.group_outputs < MATRIX_SIDE:
        return True
    return conv.terms <= _MOST_DIRECT_TERMS and conv.group_inputs <= MATRIX_SIDE


def pads_compactly(x: ir.IRNode, conv: Filter) -> bool:
    """Whether a padded copy of a row is about as long as the row. With a large dilation it could be any length."""
    return (conv.taps - 1) * (conv.dilation - 1) + conv.stride <= max(2 * hint(x.get_size()[2]), _SHORT_PADDING)


def needs_padded_copy(x: ir.IRNode, conv: Filter) -> bool:
    """Whether the portable form copies its input first, to spare explicit vector code its strided and masked loads."""
    is_slow = conv.stride > 1 or x.get_dtype().itemsize == 2 or conv.terms > SHORT_FILTER
    return is_slow and conv.taps > 1 and target_of(x).has_explicit_vectors and pads_compactly(x, conv)


def rereads(conv: Filter) -> int:
    """Returns about how often a kernel loads each input."""
    return conv.group_outputs * math.ceil(min(conv.taps, SHORT_FILTER) / conv.stride)


@dataclass(frozen=True)
class TracedForward(TracedCall):
    conv: Filter
    length: torch.SymInt | int  # This is the length of an output row.

    @property
    def suits_direct_kernel(self) -> bool:
        """Whether our direct kernel is faster than the library's forward.

        If each output reads many input channels, that holds only where a tile of output channels shares those inputs.
        """
        conv = self.conv
        is_large = conv.group_inputs > 1 and conv.terms > _MOST_TERMS_IF_WIDE and conv.group_outputs >= _WIDE_GROUP
        if is_large and self.dtype == torch.float32 and self.target.has_matrix_units:
            return False
        fills_tiles = self.groups == 1 or conv.group_outputs % SHARING_CHANNELS == 0
        shares_inputs = conv.group_outputs >= SHARING_CHANNELS and fills_tiles
        return is_narrow(conv) and (shares_inputs or conv.group_inputs == 1 or conv.terms <= MATRIX_SIDE)

    @property
    def suits_onednn(self) -> bool:
        """Whether the CPU's library, whose vectors span channels, beats our C++, whose vectors run along a row."""
        x, conv, size = self.x, self.conv, list(map(traced_hint, self.x.shape))
        return (
            traced_hint(self.length) < _ONEDNN_ROWS.get(self.target.onednn_instruction_set, {}).get(x.dtype, 0)
            and conv.is_depthwise
            and (conv.stride > 1 or x.dtype != torch.float32)
            and conv.left <= _MOST_ONEDNN_PADDING
            and traced_hint(x.stride(2)) == 1
            and size[1] >= _ONEDNN_CHANNELS
            and math.prod(size) >= _ONEDNN_ELEMENTS
        )


@dataclass(frozen=True)
class TracedBackward(TracedCall):
    # These are the forward's filter, and the mirrored one if the gradient of the input is wanted.
    filters: Sequence[Filter]


class _LoweredCase:
    x: ir.TensorBox  # This is the input of the convolution.

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.x, 1, allow_gaps=True)


@dataclass(frozen=True)
class Forward(_LoweredCase):
    x: ir.TensorBox
    weight: ir.TensorBox
    bias: ir.TensorBox | None
    conv: Filter
    groups: int
    size: Sequence[sympy.Expr]  # This is the size of the output.

    @property
    def dtype(self) -> torch.dtype:
        return self.x.get_dtype()

    @property
    def operands(self) -> list[ir.TensorBox]:
        return [each for each in (self.x, self.weight, self.bias) if each is not None]

    @property
    def fits_cpp_loop(self) -> bool:
        """Whether our C++ loop can compute it, and the input is large enough for that to pay."""
        conv = self.conv
        fits_stack = conv.stride <= _WIDEST_LOOP_STRIDE and conv.taps <= _LONGEST_LOOP_FILTER
        is_possible = conv.is_depthwise and fits_stack and pads_compactly(self.x, conv)
        return is_possible and is_worth_a_loop(self.target, self.x.get_size())

    @property
    def writes_channels_last(self) -> bool:
        """The result keeps the input's layout, unless it leaves the graph in a form that then needs a transpose."""
        return self.is_channels_last and not leaves_with_unit_stride(V.graph.current_node, 2)

    @property
    def suits_shifted_rows(self) -> bool:
        """Whether a kernel can load aligned vectors that reach past the ends of a row, and gains from that.

        With a stride, it has to select each input from two elements. That pays only for static rows in half precision.
        """
        conv, is_cheap = self.conv, self.dtype.itemsize == 2 and bool(self.size[2].is_number)
        is_plain = conv.is_depthwise and conv.taps <= UNROLLED_TAPS and conv.stride <= 1 + is_cheap
        return is_plain and is_flat_in_vectors(self.x, VECTOR_BYTES // self.dtype.itemsize)

    @property
    def has_short_rows(self) -> bool:
        return hint(self.x.get_size()[2]) < _SHORT_ROW

    @property
    def has_nothing_to_fuse(self) -> bool:
        return operation_count(self.x) == 0 and not all_readers_fuse(V.graph.current_node)


@dataclass(frozen=True)
class WeightGradientCase(_LoweredCase):
    grad: ir.TensorBox
    x: ir.TensorBox
    conv: Filter
    channels: int  # This is the number of output channels.

    @property
    def size(self) -> list[sympy.Expr]:
        """The size of ``grad``, with one channel for each pair of an output channel and an input of its group."""
        batch, _, length = self.grad.get_size()
        return [batch, sympy.Integer(self.channels * self.conv.group_inputs), length]

    def paired_sources(self) -> list[ir.Pointwise]:
        """Returns the input and the gradient, each with one channel for each of those pairs."""
        x, conv, load_x, load_grad = self.x, self.conv, self.x.make_loader(), self.grad.make_loader()

        def paired_input(index: Index) -> object:
            output, member = FloorDiv(index[1], conv.group_inputs), ModularIndexing(index[1], 1, conv.group_inputs)
            return load_x([index[0], conv.input_channel(output, member, self.channels), index[2]])

        def paired_gradient(index: Index) -> object:
            return load_grad([index[0], FloorDiv(index[1], conv.group_inputs), index[2]])

        return [
            expression(x, [*self.size[:2], x.get_size()[2]], paired_input, x.get_dtype()),
            expression(x, self.size, paired_gradient, x.get_dtype()),
        ]

    def results(self, of_taps: ir.TensorBox, of_bias: ir.TensorBox) -> tuple[ir.TensorBox, ...]:
        """Turns the sums for each pair into the gradients of the weight and of the bias."""
        pairs = [self.channels, self.conv.group_inputs]
        views = stock.view(of_taps, [*pairs, self.conv.taps]), stock.select(stock.view(of_bias, pairs), 1, 0)
        return tuple(stock.clone(stock.to_dtype(view, self.x.get_dtype())) for view in views)
