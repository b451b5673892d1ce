"""The facts about a pool or its gradient that the routes and the lowerings ask for.

A method whose name starts with ``guard`` makes the graph depend on its answer, if the sizes are symbolic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.utils import parallel_num_threads, sympy_product
from torch._inductor.virtualized import V

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import SECTOR_BYTES, VECTOR_BYTES, Target, target_of
from inductor_ext.codegen.common.windows import Axis
from inductor_ext.codegen.cpp.loop_buffer import is_worth_a_loop
from inductor_ext.codegen.triton.pool.kernels import AvgPool, MaxPoolWithIndices, Pool, ShareSum
from inductor_ext.codegen.triton.pool.plan import MANY_CHANNELS
from inductor_ext.lowerings.common.graph_queries import all_readers_fuse
from inductor_ext.lowerings.common.ir_builders import UNROLL_LIMIT, Index
from inductor_ext.lowerings.common.layouts import is_channels_last, memory_order, memory_strides
from inductor_ext.lowerings.common.producers import is_computed, operation_count

_SMALL_SIDE = 3  # The window kernel takes windows with sides of up to this length, and symbolic ones below it.
_EQUAL_ROWS = 4  # It takes a planar gradient if a thread can store each value in this many rows.
_ELEMENTS_PER_ENTRY = 4  # A table pays if the gradient has at least this many elements for each of its entries.
_NARROW_WINDOW = 4  # In wider windows, the loads of neighbouring GPU threads lie too far apart.
# Up to this many positions, no sum in our C++ loop is longer than the longest in Inductor's cascade of sums.
_LARGEST_GLOBAL_AVERAGE = 1 << 17
# A max gradient counts as sparse from this many elements for each bin. A gather at every element costs two loads for
# each bin that may cover the element, so overlapping bins tip the balance earlier.
_SPARSE_IF_EVEN, _SPARSE_IF_UNEVEN = 8, 2

# Given an index of the pool's output and a position in the input's plane, it returns what that bin adds there.
Share = Callable[[Index, Index], Any]


def pooled_axes(size: Sequence[sympy.Expr], bins: Sequence[sympy.Expr]) -> list[Axis]:
    simplify = V.graph.sizevars.simplify
    return [Axis(simplify(extent), simplify(sympy.sympify(count))) for extent, count in zip(size[-len(bins) :], bins)]


def stretches(axis: Axis) -> sympy.Expr:
    """Counts the stretches of an axis. A *stretch* is the overlap of two bins, or the part that one bin has alone."""
    return axis.bins if axis.is_even else 2 * axis.bins - 1


def is_worth_a_table(axes: Sequence[Axis]) -> bool:
    """Whether the gradient of an average should be computed once for each stretch, and then looked up."""
    entries, elements = sympy_product(map(stretches, axes)), sympy_product([axis.size for axis in axes])
    return _ELEMENTS_PER_ENTRY * hint(entries) <= hint(elements)


@dataclass(frozen=True)
class Operands:
    """An example operand of a pool and its other sizes, from which we tell whether ATen has to compute it."""

    x: Tensor
    other_sizes: Sequence[Any]


@dataclass(frozen=True)
class _Pooling:
    x: ir.TensorBox
    axes: Sequence[Axis]

    @property
    def target(self) -> Target:
        return target_of(self.x)

    @property
    def is_static(self) -> bool:
        return all(axis.is_static for axis in self.axes)

    @property
    def is_even(self) -> bool:
        return all(axis.is_even for axis in self.axes)

    @cached_property
    def fits_cpp_loop(self) -> bool:
        """Whether the target has C++ loops, and the pool's input is large enough for one to pay."""
        size = [*self.x.get_size()[: -len(self.axes)], *(axis.size for axis in self.axes)]
        return is_worth_a_loop(self.target, size)


@dataclass(frozen=True)
class Forward(_Pooling):
    node: fx.Node
    kind: type[Pool]

    @property
    def bins(self) -> list[sympy.Expr]:
        return [axis.bins for axis in self.axes]

    @property
    def with_indices(self) -> bool:
        return self.kind is MaxPoolWithIndices

    @property
    def is_global(self) -> bool:
        return all(count == 1 for count in self.bins)

    @property
    def is_evenly_spaced(self) -> bool:
        return all(axis.step is not None for axis in self.axes)

    @property
    def window(self) -> sympy.Expr:
        """The number of elements in the largest window."""
        return sympy_product([axis.widest for axis in self.axes])

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.x, len(self.axes))

    @property
    def has_no_producer(self) -> bool:
        return operation_count(self.x) == 0

    @property
    def needs_no_bin_arithmetic(self) -> bool:
        """Whether its windows are so small and regular that Inductor's own Triton kernel is as fast as ours."""
        is_regular = self.is_static and self.is_evenly_spaced and not self.with_indices
        return is_regular and bool(self.window <= UNROLL_LIMIT and self.axes[-1].widest <= _NARROW_WINDOW)

    @property
    def suits_window_kernel(self) -> bool:
        """Whether its windows are so small that the pool kernel would spend most of its time on their bounds.

        That holds in half precision, unless the bounds serve a whole vector of channels.
        """
        side = max(hint(axis.exactly_widest) for axis in self.axes)
        is_small = side <= _SMALL_SIDE if self.is_static else side < _SMALL_SIDE and self.kind is AvgPool
        is_plain = not (self.with_indices or self.is_global or self.is_even)
        return is_small and is_plain and self.x.get_dtype() in HALF_DTYPES and not self._has_vectors_of_channels

    @property
    def _has_vectors_of_channels(self) -> bool:
        """Whether its channels are last, unless it is a static pool of a small, odd number of channels."""
        if not self.is_channels_last:
            return False
        channels = hint(self.x.get_size()[-len(self.axes) - 1])
        return not self.is_static or channels >= MANY_CHANNELS or channels % 2 == 0

    @property
    def gains_from_whole_rows(self) -> bool:
        """Whether the window kernel beats Inductor's on regular windows, and no neighbour would fuse with Inductor's.

        Inductor loads each tap on its own. The window kernel takes the taps of a row from one vector, which an average
        over overlapping windows does not allow.
        """
        is_faster = (self.is_even or self.kind is not AvgPool) and self.window != 1 and not self.is_global
        is_alone = not is_computed(self.x) and not all_readers_fuse(self.node)
        return self.needs_no_bin_arithmetic and is_faster and is_alone and not self.is_channels_last

    @property
    def can_share_a_reduction(self) -> bool:
        """Whether it is a global pool of a computed input which other nodes read too."""
        has_other_readers = len(self.node.all_input_nodes[0].users) > 1
        return self.is_global and not self.with_indices and has_other_readers and is_computed(self.x)

    def guard_fits_global_loop(self) -> bool:
        """Whether the input needs no copy, each thread gets an image of its own, and an average stays accurate."""
        size = list(map(hint, self.x.get_size()))
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(size, memory_strides(self.x)))
        if span != math.prod(size) or math.prod(size[: -len(self.axes) - 1]) < parallel_num_threads():
            return False
        return self.kind is not AvgPool or self.guard_plane_is_below(_LARGEST_GLOBAL_AVERAGE + 1)

    def guard_plane_is_below(self, limit: int) -> bool:
        plane = sympy_product([axis.size for axis in self.axes])
        return V.graph.sizevars.evaluate_expr(plane < limit, fallback_value=False)


@dataclass(frozen=True)
class Gradient(_Pooling):
    """Here ``x`` is the gradient of the pool's output. Only the gradient of a max pool has ``indices``."""

    indices: ir.TensorBox | None
    writes_channels_last: bool

    @property
    def order(self) -> list[int]:
        """The dimensions of the result, from the slowest in memory to the fastest."""
        return memory_order(len(self.x.get_size()), self.writes_channels_last)

    @property
    def transposed(self) -> Forward:
        """The sum pool that computes this gradient. Each of its windows lists the bins that cover one element."""
        return Forward(self.x, [axis.transposed() for axis in self.axes], V.graph.current_node, ShareSum)

    @property
    def is_sparse(self) -> bool:
        """Whether it is the gradient of a max pool, and most of its elements are zero."""
        elements_per_bin = math.prod(hint(axis.size) / hint(axis.bins) for axis in self.axes)
        return self.indices is not None and elements_per_bin >= (_SPARSE_IF_EVEN if self.is_even else _SPARSE_IF_UNEVEN)

    @property
    def suits_window_kernel(self) -> bool:
        """Whether it is the gradient of an average with uneven bins, whose loads or bounds a patch can share."""
        if self.indices is not None or self.is_even:
            return False
        if self.writes_channels_last:
            return not self.is_static or hint(self.x.get_size()[1]) * self.x.get_dtype().itemsize % VECTOR_BYTES == 0
        if not self.is_static:
            return not is_worth_a_table(self.axes)
        # A thread can store one value in several equal rows. That pays if each warp then writes whole sectors.
        first, *others = self.axes
        row_bytes = math.prod(int(axis.size) for axis in others) * self.x.get_dtype().itemsize
        return first.is_even and bool(first.widest >= _EQUAL_ROWS) and row_bytes % SECTOR_BYTES == 0

    @property
    def overflows_int32(self) -> bool:
        """Whether its bin arithmetic would overflow in Inductor's Triton kernels, which use int32 for small tensors."""
        return any(axis.is_static and not axis.fits_int32 for axis in self.axes)

    @property
    def suits_its_consumers(self) -> bool:
        """Whether the Triton kernels that read the gradient can compute it in place of a load.

        With symbolic sizes they should not, because they would divide by those sizes at every element.
        """
        return self.is_static and not self.overflows_int32 and all_readers_fuse(V.graph.current_node)

    def guard_enlarges(self) -> bool:
        """Whether some axis has more bins than elements. One guard covers all axes, so there are two graphs at most."""
        shrinks = sympy.And(*(sympy.Le(axis.bins, axis.size) for axis in self.axes))
        return not V.graph.sizevars.evaluate_expr(shrinks, fallback_value=False)
