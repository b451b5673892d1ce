"""Decides whether a kernel can write a tensor that leaves the region of an attention, and describes that tensor."""

from typing import Any

import torch
from torch import fx

from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.attention import DELTA, GRADIENT, PROBABILITY, Kind, Result
from inductor_ext.codegen.common.formula import Dims, Term, constant
from inductor_ext.lowerings.attention.algebra import factors_of, without_scale
from inductor_ext.lowerings.attention.axes import flat, is_same, shape_of
from inductor_ext.lowerings.attention.operands import Placed, destination, origin, summed_dims
from inductor_ext.lowerings.attention.precision import precision_of
from inductor_ext.lowerings.attention.region import CANCELLED, FUSED_TYPES, IN_TILES, Exit, Region, is_unknown
from inductor_ext.lowerings.attention.search import (
    NotFusible,
    is_plain_product,
    name_of,
)
from inductor_ext.lowerings.common.graph_queries import is_backward
from inductor_ext.lowerings.common.provenance import dtype_of

aten = torch.ops.aten


class RegionWithExits(Region):
    """Each method that is named ``_leaves_by`` adds an exit if it returns True."""

    def _leaves_by_product(self, node: Any) -> bool:
        if not is_plain_product(node) or sum(each in self.values for each in node.args[:2]) != 1:
            return False
        is_first = node.args[0] in self.values
        (*batch, left, right), term = self._inside(node.args[not is_first])
        if self.candidate.quotient not in self.values or not term.givens & IN_TILES or is_unknown(term):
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
        values = matrix.matrix(feature) if is_forward else self.forward.matrix
        assert values
        key_side = self.scores.of_keys.element.axes | values.element.axes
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
        if kept is None or not is_whole or GRADIENT not in term.givens or is_unknown(term):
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
            is_gradient = not term.givens.isdisjoint([GRADIENT, DELTA, CANCELLED])
            is_placed = all(dim or is_same(size, 1) for dim, size in zip(dims, shape_of(operand)))
            is_known = is_placed and not is_unknown(term) and not self._sink.is_in(dims)
            if not (is_gradient and is_known and dtype_of(operand) in FUSED_TYPES):
                raise NotFusible(self._why_stored(node, term))
            self._add_exit(
                operand, Kind.SUM if term.givens & IN_TILES else Kind.POINTWISE, self._plain_result(operand, dims, term)
            )

    def _why_stored(self, reader: fx.Node, term: Term) -> str:
        what = "probabilities" if PROBABILITY in term.givens else "scores"
        if reader.op == "output":
            return f"its {what} are returned"
        if is_backward(reader):
            return f"its backward is not that of a softmax and pointwise ops, since it holds {name_of(reader)}"
        return f"its {what} are read by {name_of(reader)}, which the kernel cannot compute in their place"

    def _plain_result(self, node: fx.Node, dims: Dims, term: Term) -> Result:
        placed, (term, scale) = Placed(node, dims), without_scale(_zeroed(term))
        return Result(term, dims, placed.dtype, placed.order, scale)

    def _add_exit(self, node: fx.Node, kind: Kind, result: Result) -> None:
        self._outside.add(node)
        self.exits.append(Exit(node, kind, result))


def _zeroed(term: Term) -> Term:
    return term.replaced({CANCELLED: constant(0)})
