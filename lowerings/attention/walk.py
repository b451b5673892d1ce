"""Follows the scores of one attention from node to node, and gives each node its term. It changes nothing."""

import heapq
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.attention import DELTA, GRADIENT, PROBABILITY, SCORE
from inductor_ext.codegen.common.formula import Dim, Term, apply, cast, load, scaled
from inductor_ext.lowerings.attention import sinks
from inductor_ext.lowerings.attention.algebra import polynomial, ratio
from inductor_ext.lowerings.attention.axes import Axes, flat, is_same, rearranges, shape_of
from inductor_ext.lowerings.attention.exits import RegionWithExits
from inductor_ext.lowerings.attention.operands import reduced_dims
from inductor_ext.lowerings.attention.pointwise import is_translatable, translate
from inductor_ext.lowerings.attention.region import (
    CANCELLED,
    IN_TILES,
    UNKNOWN,
    Region,
    Value,
    is_unknown,
    is_zeros,
)
from inductor_ext.lowerings.attention.search import (
    BIASED_PRODUCTS,
    Candidate,
    NotFusible,
    is_plain_product,
    name_of,
)
from inductor_ext.lowerings.attention.sides import EagerMask
from inductor_ext.lowerings.softmax.patterns import safe_softmax_operands

aten = torch.ops.aten


class _Walk(RegionWithExits):
    def walk(self) -> None:
        pending, seen = [self.candidate.product], {self.candidate.product}
        while pending:
            node = heapq.heappop(pending)
            if node.target is aten.sym_size.int and free_symbols(node.meta["val"]):
                self.sizes_read.append(node)
                continue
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
            return Value(reduced_dims(node, first.dims), UNKNOWN)
        if node.target in (aten.amax.default, aten.max.dim):
            return Value(
                reduced_dims(node, first.dims), Term("top", (first.term, self._over(node, first)), torch.float32)
            )
        if node.target is operator.getitem:
            return self._one_result(node, first)
        if packet is aten.sum:
            return self._row_sum(node, first)
        if safe_softmax_operands(node) and self.values.get(node.args[2]) == self.values.get(self.candidate.quotient):
            self.is_safe = not self._is_shifted  # Subtracting the maximum has turned a dead row into NaN.
            return self._inside(node.args[2])
        if any(CANCELLED in each.term.givens for each in inside) and (value := self._cancelled(node)):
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
        shape = shape_of(node)
        dims: list[Dim] = [()] * len(shape)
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
        if is_unknown(term):
            raise NotFusible("its input is not a pointwise function of the scores")
        others, self.keys = sorted(free, key=lambda dim: set(dim) == set(keys))
        self.rows, self.softmax_input = self.axes.leaves(self._batch) + others, term
        return Value(dims, self._sink.probabilities(over))

    def _one_result(self, node: Any, whole: Value) -> Value:
        source, number = node.args
        if packet_of(source) is not aten.native_dropout:
            return Value(whole.dims, UNKNOWN if number else whole.term)
        mask = load(EagerMask(source), (flat(whole.dims),), torch.bool)
        kept = apply("mul", cast(whole.term, torch.float32), cast(mask, torch.float32))
        return Value(
            whole.dims, mask if number else scaled(kept, 1 / (1 - source.args[1]) if source.args[1] < 1 else 0)
        )

    def _row_sum(self, node: fx.Node, summed: Value) -> Value | None:
        """Knows the two sums along a row that the backward of a softmax holds, and so needs no walk for them."""
        dims = reduced_dims(node, summed.dims)
        if is_unknown(summed.term):
            return Value(dims, UNKNOWN)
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
                return Value(dims, CANCELLED)
        return None

    def _cancelled(self, node: Any) -> Value | None:
        terms = [self.values[each].term if each in self.values else None for each in node.all_input_nodes]
        packet = packet_of(node)
        if packet is aten.add and len(terms) == 2 and not node.kwargs and CANCELLED in terms:
            other = node.all_input_nodes[terms[0] == CANCELLED]
            return self._inside(other) if other in self.values and self._inside(other).term.givens & IN_TILES else None
        is_scattered = (
            node.target is aten.scatter.src
            and self.values.get(node.args[3], Value((), UNKNOWN)).term == CANCELLED
            and is_zeros(node.args[0])
        )
        is_multiple = (packet is aten.mul and CANCELLED in terms) or (packet is aten.div and terms[0] == CANCELLED)
        if is_scattered or is_multiple:
            return Value(((),) * len(shape_of(node)), CANCELLED)
        return None


def region_of(candidate: Candidate) -> Region:
    """Walks the region until no reshape splits an axis any more, so that all terms speak of the same axes."""
    axes, draws_dropout = Axes(), True
    while True:
        known = len(axes.sizes)
        try:
            region = _Walk(candidate, axes, draws_dropout)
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
