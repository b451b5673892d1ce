"""What is known of one attention while its scores are followed through the joint forward and backward graph.

The *region* is every node that is computed from the first product and has an element for each query and key, or for
each row. Each of them becomes a term. An *exit* is a tensor that leaves the region, as the result of a product or of a
sum does, and a kernel will write it. ``walk.py`` finds the nodes, and ``exits.py`` the exits.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.attention import DELTA, GRADIENT, PROBABILITY, SCORE, Kind, Product, Result
from inductor_ext.codegen.common.formula import Dim, Dims, Term, given, load, scaled
from inductor_ext.lowerings.attention import sinks
from inductor_ext.lowerings.attention.axes import Axes, flat, is_same, shape_of
from inductor_ext.lowerings.attention.operands import Placed, origin, reduced_dims
from inductor_ext.lowerings.attention.precision import precision_of
from inductor_ext.lowerings.attention.search import (
    PLAIN_PRODUCTS,
    Candidate,
    NotFusible,
    matrices_of,
)
from inductor_ext.lowerings.attention.sides import Sides
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten

IN_TILES = frozenset([SCORE, PROBABILITY, GRADIENT])
# No kernel can compute this value. It stands for the steps inside a softmax, which no exit may depend on.
UNKNOWN = given("unknown")
# This value is zero by algebra. It is the gradient of a maximum that is subtracted before a softmax.
CANCELLED = given("cancelled")
FUSED_TYPES = (*HALF_DTYPES, torch.float32)
_MATRIX_COPIES = 6  # A shared side may be stored if it is no larger than this many matrices.


class Value(NamedTuple):
    dims: Dims
    term: Term


class Exit(NamedTuple):
    node: fx.Node
    kind: Kind
    result: Result


class Region:
    keys: Dim  # These three are known once the walk has reached the softmax.
    rows: Dim
    softmax_input: Term
    queries: Dim  # This is known once it has reached the second product.

    def __init__(self, candidate: Candidate, axes: Axes, draws_dropout: bool) -> None:
        self.candidate, self.axes = candidate, axes
        self.values: dict[fx.Node, Value] = {}
        self.exits: list[Exit] = []  # The first is the forward's result.
        self.sizes_read: list[fx.Node] = []  # These nodes read nothing but a size from the region.
        self.gradients: Product | None = None
        self.is_safe = self._is_shifted = False
        self._outside: set[fx.Node] = set()  # These nodes stay in the graph, so a side is not followed through them.
        self._sink = sinks.Sink(axes)
        product = candidate.product
        if any(dtype_of(each) not in FUSED_TYPES for each in (candidate.quotient, product)):
            raise NotFusible("matrix units take float32 and half precision, and it has another type")
        if any(free_unbacked_symbols(each.meta["val"]) for each in matrices_of(product)):
            raise NotFusible("one of its sizes depends on the data")
        if any(is_same(size, 0) for each in matrices_of(product) for size in shape_of(each)):
            raise NotFusible("it is empty")
        *batch, first, second = self._dims = tuple(axes.named(dim, size) for dim, size in enumerate(shape_of(product)))
        self._batch, self._free = flat(batch), (first, second)
        self._matrices, self._scale = self._operands(product, self._dims)
        largest = max(axes.typical(each.element.axes) for each in self._matrices[:2])
        self.sides = Sides(axes, self._batch, self._free, _MATRIX_COPIES * largest, self._special, draws_dropout)

    @property
    def scores(self) -> Product:
        return self._oriented(self._matrices)

    @property
    def forward(self) -> Result:
        return self.exits[0].result

    @property
    def needs_exact_delta(self) -> bool:
        """Whether a gradient sums over all keys, as that of a scale does.

        The terms of such a sum nearly cancel, so it magnifies any mismatch between them and ``DELTA``. That value then
        has to be summed from the same tiles, since the stored output has been rounded in another way.
        """
        return any(
            kind is Kind.SUM and DELTA in result.term.givens and set(self.keys).isdisjoint(flat(result.dims))
            for _, kind, result in self.exits
        )

    def _special(self, node: Any, dims: Dims) -> Term | None:
        """Gives the terms of the sides that belong to this attention's backward."""
        if node in self._outside or node in self.values:
            return load(node, dims, node.meta["val"].dtype) if node in self._outside else None
        if node.target is aten.slice_scatter.default and is_zeros(node.args[0]):
            return self._sink.scattered(node, dims, self.sides)
        if packet_of(node) not in PLAIN_PRODUCTS or not self.exits or dtype_of(node) not in FUSED_TYPES:
            return None
        values, keys = self.forward.matrix, set(self.axes.leaves(self.keys))
        assert values
        is_whole = set(flat(dims)) == {*self.axes.leaves(self.rows), *keys} and keys in map(set, dims[-2:])
        if not is_whole or not is_same(shape_of(node.args[0])[-1], self.axes.sizes[values.feature]):
            return None
        product, scale = self._operands(node, dims)
        product = self._oriented(product)
        if product.of_keys != values or self.gradients not in (None, product):
            return None
        self.gradients = product
        return scaled(GRADIENT, scale)

    def _operands(self, node: fx.Node, dims: Dims) -> tuple[Product, float]:
        """Returns the matrices of a product in the order in which it has them, and the factor that they leave out."""
        (*batch, first, second), (left, right) = dims, matrices_of(node)
        feature = self._feature(shape_of(left)[-1])
        placed = [
            origin(self.axes, Placed(matrix, (*batch, *own)), feature, flat(own), self._outside)
            for matrix, own in ((left, [first, (feature,)]), (right, [(feature,), second]))
        ]
        precision = precision_of(left.meta["val"].dtype, [each.dtype for each in placed])
        return Product(placed[0].matrix(feature), placed[1].matrix(feature), precision), placed[0].scale * placed[
            1
        ].scale

    def _oriented(self, product: Product) -> Product:
        is_reversed = not product.of_rows.element.axes.isdisjoint(self.keys)
        return Product(product.of_keys, product.of_rows, product.precision) if is_reversed else product

    def _feature(self, size: Any) -> int:
        """Returns the axis for the features of a head. A tile needs their number, so a symbolic one becomes a guard."""
        width = int(size)
        if width < 2:
            raise NotFusible("a head has fewer than two features")
        return self.axes.named(("feature", width), width)[0]

    def _inside(self, node: fx.Node) -> Value:
        dims, term = self.values[node]
        return Value(tuple(map(self.axes.leaves, dims)), term)

    def _over(self, reduction: fx.Node, operand: Value) -> Dim:
        kept = flat(reduced_dims(reduction, operand.dims))
        return tuple(axis for axis in flat(operand.dims) if axis not in kept)


def is_unknown(term: Term) -> bool:
    return any(part == UNKNOWN or part.op == "top" for part in term.parts)


def is_zeros(node: fx.Node) -> bool:
    return node.target is aten.full.default and bool(node.args[1] == 0)
