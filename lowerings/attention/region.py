"""Follows the scores of one attention through the joint graph, which holds the forward and the backward.

The *region* is every node that is computed from the first product and has an element for each query and key, or for
each row. Each of them becomes a term. An *exit* is a tensor that leaves the region, as the result of a product or of a
sum does, and a kernel will write it. This module changes nothing in the graph.
"""

import heapq
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.attention import DELTA, GRADIENT, PROBABILITY, SCORE, Kind, Product, Result
from inductor_ext.codegen.common.formula import Dim, Dims, Term, apply, cast, constant, given, load, scaled
from inductor_ext.lowerings.attention import sinks
from inductor_ext.lowerings.attention.algebra import factors_of, polynomial, ratio, without_scale
from inductor_ext.lowerings.attention.axes import Axes, flat, is_same, rearranges, shape_of
from inductor_ext.lowerings.attention.operands import Placed, destination, origin, reduced_dims, summed_dims
from inductor_ext.lowerings.attention.pointwise import is_translatable, translate
from inductor_ext.lowerings.attention.precision import precision_of
from inductor_ext.lowerings.attention.search import (
    BIASED_PRODUCTS,
    PLAIN_PRODUCTS,
    Candidate,
    NotFusible,
    is_plain_product,
    matrices_of,
    name_of,
)
from inductor_ext.lowerings.attention.sides import EagerMask, Sides
from inductor_ext.lowerings.common.provenance import dtype_of
from inductor_ext.lowerings.softmax.ops import decomposed_safe_softmax

aten = torch.ops.aten

IN_TILES = frozenset([SCORE, PROBABILITY, GRADIENT])
# No kernel can compute this value. It stands for the steps inside a softmax, which no exit may depend on.
_UNKNOWN = given("unknown")
# This value is zero by algebra. It is the gradient of a maximum that is subtracted before a softmax.
_CANCELLED = given("cancelled")
_TYPES = (*HALF_DTYPES, torch.float32)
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
        self.gradients: Product | None = None
        self.is_safe = self._is_shifted = False
        self._outside: set[fx.Node] = set()  # These nodes stay in the graph, so a side is not followed through them.
        self._sink = sinks.Sink(axes)
        product = candidate.product
        if any(dtype_of(each) not in _TYPES for each in (candidate.quotient, product)):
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

    def walk(self) -> None:
        pending, seen = [self.candidate.product], {self.candidate.product}
        while pending:
            node = heapq.heappop(pending)
            value = self._first_value(node) if node is self.candidate.product else self._value(node)
            if value:
                self.values[node] = value
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
            elif not self._leaves_by_product(node) and not self._leaves_by_sum(node):
                self._store_operands(node)
        if not self.exits:
            raise NotFusible("no product reads its probabilities")

    # The methods from here on give the value of a node, or None if it lies outside the region.

    def _first_value(self, node: Any) -> Value:
        term = scaled(SCORE, self._scale)
        if packet_of(node) in BIASED_PRODUCTS:
            alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
            if isinstance(alpha, fx.Node) or isinstance(beta, fx.Node):
                raise NotFusible(f"the factors of its {name_of(node)} are symbolic")
            term = scaled(term, alpha)
            term = apply("add", term, scaled(self.sides(node.args[0], self._dims), beta)) if beta else term
        return Value(self._dims, term)

    def _value(self, node: Any) -> Value | None:
        inside = [self._inside(each) for each in node.all_input_nodes if each in self.values]
        first, packet = inside[0], packet_of(node)
        if node is self.candidate.quotient:
            return self._softmax()
        if node is self.candidate.total or packet is aten.any:
            return Value(reduced_dims(node, first.dims), _UNKNOWN)
        if node.target in (aten.amax.default, aten.max.dim):
            return Value(
                reduced_dims(node, first.dims), Term("top", (first.term, self._over(node, first)), torch.float32)
            )
        if node.target is operator.getitem:
            return self._one_result(node, first)
        if packet is aten.sum:
            return self._row_sum(node, first)
        if decomposed_safe_softmax(node) and self.values.get(node.args[2]) == self.values.get(self.candidate.quotient):
            self.is_safe = not self._is_shifted  # Subtracting the maximum has turned a dead row into NaN.
            return self._inside(node.args[2])
        if any(_CANCELLED in each.term.givens for each in inside) and (value := self._cancelled(node)):
            return value
        if rearranges(node):
            dims = self.axes.after(node, first.dims)
            return None if dims is None else Value(dims, first.term)
        if packet is aten.native_dropout:
            return first if node.args[2] and node.args[0].meta["val"].is_contiguous() else None
        if packet in (aten.cat, aten.slice) and len(inside) == 1:
            changed = self._sink.after(node, first.dims, first.term, self.values, self.sides)
            return changed and Value(*changed)
        return self._pointwise(node) if is_translatable(node) and not is_plain_product(node) else None

    def _pointwise(self, node: fx.Node) -> Value | None:
        shape, dims = shape_of(node), [()] * len(shape_of(node))
        for operand in (each for each in node.all_input_nodes if each in self.values):
            own = self._inside(operand).dims
            for place, dim in enumerate(own, len(shape) - len(own)):
                if dim and dims[place] not in ((), dim):
                    return None
                dims[place] = dim or dims[place]
        if not all(dim or is_same(size, 1) for dim, size in zip(dims, shape)):
            return None
        whole = tuple(dims)
        return Value(
            whole,
            translate(node, lambda each: self.values[each].term if each in self.values else self.sides(each, whole)),
        )

    def _softmax(self) -> Value:
        dims, exponentials = self._inside(self.candidate.exponentials)
        over = self._over(self.candidate.total, Value(dims, exponentials))
        term = _unshifted(exponentials.args[0], over) if exponentials.op == "exp" else None
        if not term or self._pointwise(self.candidate.quotient) is None:
            raise NotFusible("its exponentials are not taken relative to the maximum of their row")
        while earlier := _unshifted(term, over):
            term, self._is_shifted = earlier, True
        keys = self._sink.without(over)
        free = [self.axes.leaves(dim) for dim in self._free]
        if not keys or set(keys) not in map(set, free):
            raise NotFusible("the softmax does not run along exactly the rows or the columns of the first product")
        if _is_unknown(term):
            raise NotFusible("its input is not a pointwise function of the scores")
        others, self.keys = sorted(free, key=lambda dim: set(dim) == set(keys))
        self.rows, self.softmax_input = self.axes.leaves(self._batch) + others, term
        return Value(dims, self._sink.probabilities(over))

    def _one_result(self, node: Any, whole: Value) -> Value:
        source, number = node.args
        if packet_of(source) is not aten.native_dropout:
            return Value(whole.dims, _UNKNOWN if number else whole.term)
        mask = load(EagerMask(source), whole.dims, torch.bool)
        kept = apply("mul", cast(whole.term, torch.float32), cast(mask, torch.float32))
        return Value(
            whole.dims, mask if number else scaled(kept, 1 / (1 - source.args[1]) if source.args[1] < 1 else 0)
        )

    def _row_sum(self, node: fx.Node, summed: Value) -> Value | None:
        """Knows the two sums along a row that the backward of a softmax holds, and so needs no walk for them."""
        dims = reduced_dims(node, summed.dims)
        if _is_unknown(summed.term):
            return Value(dims, _UNKNOWN)
        if not self.gradients or set(self._sink.without(self._over(node, summed))) != set(self.keys):
            return None
        of_keys, of_sink = sinks.separated(summed.term)
        weighted = apply("mul", GRADIENT, self.forward.term)
        if (factor := ratio(of_keys, weighted)) and (not of_sink or polynomial(of_sink) == 0):
            return Value(dims, scaled(DELTA, factor / self.forward.scale))
        # With the factor that was just returned, ``DELTA`` cancels however that factor was rounded.
        for delta in {part for part in of_keys.parts if part.givens == {DELTA}}:
            factor = ratio(of_keys, apply("sub", weighted, apply("mul", PROBABILITY, delta)))
            is_delta = abs((ratio(delta, DELTA) or 0) * self.forward.scale - 1) < 1e-12
            sink_matches = (
                ratio(of_sink, apply("mul", sinks.SINK_PROBABILITY, delta)) == -(factor or 0)
                if of_sink
                else not self._sink.exists
            )
            if factor and is_delta and sink_matches:
                return Value(dims, _CANCELLED)
        return None

    def _cancelled(self, node: Any) -> Value | None:
        terms = [self.values[each].term if each in self.values else None for each in node.all_input_nodes]
        packet = packet_of(node)
        if packet is aten.add and len(terms) == 2 and not node.kwargs and _CANCELLED in terms:
            other = node.all_input_nodes[terms[0] == _CANCELLED]
            return self._inside(other) if other in self.values and self._inside(other).term.givens & IN_TILES else None
        is_scattered = (
            node.target is aten.scatter.src
            and self.values.get(node.args[3], Value((), _UNKNOWN)).term == _CANCELLED
            and _is_zeros(node.args[0])
        )
        is_multiple = (packet is aten.mul and _CANCELLED in terms) or (packet is aten.div and terms[0] == _CANCELLED)
        if is_scattered or is_multiple:
            return Value(((),) * len(shape_of(node)), _CANCELLED)
        return None

    # The methods from here on make exits.

    def _leaves_by_product(self, node: Any) -> bool:
        if not is_plain_product(node) or sum(each in self.values for each in node.args[:2]) != 1:
            return False
        is_first = node.args[0] in self.values
        (*batch, left, right), term = self._inside(node.args[not is_first])
        if self.candidate.quotient not in self.values or not term.givens & IN_TILES or _is_unknown(term):
            return False
        if set(flat([*batch, left, right])) != set(self.axes.leaves(self.rows + self.keys)):
            return False
        free, inner = (left, right) if is_first else (right, left)
        keys, is_forward = set(self.axes.leaves(self.keys)), not self.exits
        if is_forward and (set(inner) != keys or PROBABILITY not in term.givens):
            raise NotFusible("the second product does not sum along the axis of the softmax")
        feature = self._feature(shape_of(node)[-1 if is_first else -2])
        own = [inner, (feature,)] if is_first else [(feature,), inner]
        matrix = origin(
            self.axes, Placed(node.args[is_first], (*batch, *own)), feature, {*inner, feature}, self._outside
        )
        if is_forward:
            self.queries = tuple(
                axis for axis in self.rows if axis in free and axis not in self.axes.leaves(self._batch)
            )
        key_side = self.scores.of_keys.element.axes | set(
            flat(matrix.dims) if is_forward else self.forward.matrix.element.axes
        )
        over_keys, queries = set(inner) == keys, set(self.axes.leaves(self.queries))
        if over_keys and not queries <= set(free):
            return False
        if not over_keys and not (set(free) == keys and queries <= set(inner) and key_side.isdisjoint(inner)):
            return False
        groups = () if over_keys else [axis for axis in flat(batch) if axis not in key_side]
        own = [free, (feature,)] if is_first else [(feature,), free]
        last = destination(self.axes, Placed(node, (*batch, *own)), {*free, feature}, groups, not is_forward)
        term, scale = without_scale(_zeroed(term))
        factors = factors_of(term, PROBABILITY)
        is_bounded = factors is not None and all(
            each.op == "cast" and each.args[0].dtype == torch.bool for each in factors
        )
        precision = precision_of(node.args[0].meta["val"].dtype, [matrix.dtype], last.dtype, is_bounded and is_forward)
        result = Result(
            term,
            last.dims,
            last.dtype,
            last.order,
            scale * matrix.scale * last.scale,
            matrix.matrix(feature),
            precision,
        )
        self._add_exit(
            last.node, Kind.FORWARD if is_forward else Kind.OVER_KEYS if over_keys else Kind.OVER_QUERIES, result
        )
        return True

    def _leaves_by_sum(self, node: Any) -> bool:
        if packet_of(node) is not aten.sum:
            return False
        dims, term = self._inside(node.args[0])
        kept = summed_dims(node, dims)
        is_whole = self.exits and set(flat(dims)) == set(self.axes.leaves(self.rows + self.keys))
        if kept is None or not is_whole or GRADIENT not in term.givens or _is_unknown(term):
            return False
        self._add_exit(node, Kind.SUM, self._plain_result(node, kept, term))
        return True

    def _store_operands(self, node: fx.Node) -> None:
        """Makes the kernels write what ``node`` reads from the region. That is only worth it for a gradient."""
        self._outside.add(node)
        for operand in node.all_input_nodes:
            if operand not in self.values or operand in self._outside:
                continue
            dims, term = self._inside(operand)
            is_gradient = not term.givens.isdisjoint([GRADIENT, DELTA, _CANCELLED])
            is_placed = all(dim or is_same(size, 1) for dim, size in zip(dims, shape_of(operand)))
            is_known = is_placed and not _is_unknown(term) and not self._sink.is_in(dims)
            if not (is_gradient and is_known and dtype_of(operand) in _TYPES):
                raise NotFusible(self._why_stored(node, term))
            self._add_exit(
                operand, Kind.SUM if term.givens & IN_TILES else Kind.POINTWISE, self._plain_result(operand, dims, term)
            )

    def _why_stored(self, reader: fx.Node, term: Term) -> str:
        what = "probabilities" if PROBABILITY in term.givens else "scores"
        if reader.op == "output":
            return f"its {what} are returned"
        if reader.meta.get("partitioner_tag") == "is_backward":
            return f"its backward is not that of a softmax and pointwise ops, since it holds {name_of(reader)}"
        return f"its {what} are read by {name_of(reader)}, which the kernel cannot compute in their place"

    def _plain_result(self, node: fx.Node, dims: Dims, term: Term) -> Result:
        placed, (term, scale) = Placed(node, dims), without_scale(_zeroed(term))
        return Result(term, dims, placed.dtype, placed.order, scale)

    def _add_exit(self, node: fx.Node, kind: Kind, result: Result) -> None:
        self._outside.add(node)
        self.exits.append(Exit(node, kind, result))

    # The methods from here on read the operands.

    def _special(self, node: Any, dims: Dims) -> Term | None:
        """Gives the terms of the sides that belong to this attention's backward."""
        if node in self._outside or node in self.values:
            return load(node, dims, node.meta["val"].dtype) if node in self._outside else None
        if node.target is aten.slice_scatter.default and _is_zeros(node.args[0]):
            return self._sink.scattered(node, dims, self.sides)
        if packet_of(node) not in PLAIN_PRODUCTS or not self.exits or dtype_of(node) not in _TYPES:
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


def region_of(candidate: Candidate) -> Region:
    """Walks the region until no reshape splits an axis any more, so that all terms speak of the same axes."""
    axes, draws_dropout = Axes(), True
    while True:
        known = len(axes.sizes)
        try:
            region = Region(candidate, axes, draws_dropout)
            region.walk()
        except NotFusible:
            if len(axes.sizes) == known:
                raise
            continue
        if draws_dropout and region.sides.dropout_escapes(region.values):
            draws_dropout = False
        elif len(axes.sizes) == known:
            return region


def _unshifted(term: Term, over: Dim) -> Term | None:
    """Returns ``x`` if ``term`` is ``x`` minus its maximum along the axes ``over``."""
    is_shift = term.op == "sub" and term.args[1].op == "top" and term.args[1].args == (term.args[0], over)
    return term.args[0] if is_shift else None


def _is_unknown(term: Term) -> bool:
    return any(part == _UNKNOWN or part.op == "top" for part in term.parts)


def _zeroed(term: Term) -> Term:
    return term.replaced({_CANCELLED: constant(0)})


def _is_zeros(node: fx.Node) -> bool:
    return node.target is aten.full.default and node.args[1] == 0
