"""Replaces the exits of a region with our ops, one for each kernel. The nodes of the region are then unused."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.attention import (
    DELTA,
    GRADIENT,
    INVERSE_TOTAL,
    LOG2_E,
    LOG_TOTAL,
    PROBABILITY,
    SCORE,
    TOP,
    Kind,
    Matrix,
    Result,
    Softmax,
    Spans,
    Work,
)
from inductor_ext.codegen.common.formula import Term, apply, load, numbered, scaled, tensors_in, where
from inductor_ext.codegen.triton.attention.plan import WIDEST_SUMS
from inductor_ext.lowerings.attention import ops, sinks
from inductor_ext.lowerings.attention.algebra import factors_of, vanishes_with_probability
from inductor_ext.lowerings.attention.axes import flat
from inductor_ext.lowerings.attention.editor import Editor
from inductor_ext.lowerings.attention.masks import masks_in
from inductor_ext.lowerings.attention.region import Exit, Region
from inductor_ext.lowerings.attention.sides import NUMBER_TYPES, EagerMask, RandomKeys
from inductor_ext.lowerings.common.provenance import ancestors

aten = torch.ops.aten


class Rewrite:
    def __init__(self, region: Region, editor: Editor) -> None:
        self._region, self._editor = region, editor
        self._made: dict[Any, fx.Node] = {}
        self._meanings: dict[Term, Term] = {}  # It says how a gradient kernel computes each given value.
        self._input, self._sink = sinks.separated(region.softmax_input)
        self._input = _unmerged(self._input)
        self._masks = masks_in(region)

    def run(self) -> None:
        forward, *others = self._region.exits
        needs_delta = any(DELTA in each.result.term.givens for each in others)
        output = self._forward(forward, bool(others), needs_delta and not self._region.needs_exact_delta)
        if self._region.needs_exact_delta:
            self._sum_delta(others[0].node)
        elif needs_delta:
            first = next(
                (each for each in others if each.kind is Kind.OVER_KEYS and self._is_ready(each, others)), None
            )
            self._with_delta(first, output)
            others = [each for each in others if each is not first]
        while others:
            together = [each for each in others if each is others[0] or self._can_share(others[0], each)][:2]
            self._gradients(together)
            others = [each for each in others if not any(each is done for done in together)]

    def _forward(self, exit: Exit, is_training: bool, gives_delta: bool) -> Matrix:
        """Returns the output, in a form that is exact enough to compute ``DELTA`` from if it ``gives_delta``."""
        region, result = self._region, exit.result
        assert result.matrix and result.precision
        results = [result]
        if is_training:
            results += map(self._per_row, (TOP, INVERSE_TOTAL if result.precision.pieces > 2 else LOG_TOTAL))
        if gives_delta and result.precision.pieces > 1 and result.dtype in HALF_DTYPES:
            results.append(result._replace(dtype=torch.float32))  # Eager's backward is as exact as float32.
        softmax = Softmax(self._input, self._sink, region.is_safe, factors_of(result.term, PROBABILITY) is not None)
        work = self._work(Kind.FORWARD, results, exit.node)._replace(softmax=softmax, scores=region.scores)
        nodes = self._emit(ops.attention, work, region.candidate.quotient, exit.node)
        self._editor.replace(exit.node, nodes[0])
        if is_training:
            top, total = (load(node, results[1].dims, torch.float32) for node in nodes[1:3])
            self._recall_probabilities(top, total, results[2].term)
        exact = 3 if len(results) > 3 else 0
        return Matrix(
            load(nodes[exact], result.dims, results[exact].dtype), result.matrix.feature, results[exact].dtype
        )

    def _recall_probabilities(self, top: Term, total: Term, form: Term) -> None:
        """Says how the gradient kernels compute the probabilities again. ``form`` says what ``total`` holds."""

        def probability(term: Term) -> Term:
            exponent = scaled(apply("sub", term, top), LOG2_E)
            if form == LOG_TOTAL:
                return apply("exp2", apply("sub", exponent, total))
            return apply("mul", apply("exp2", exponent), total)

        self._meanings |= {TOP: top, PROBABILITY: probability(self._input)}
        self._meanings |= {sinks.SINK_PROBABILITY: probability(self._sink)} if self._sink else {}

    def _with_delta(self, exit: Exit | None, output: Matrix) -> None:
        """The kernel of the queries' gradient holds the output's gradient anyway, so it computes ``DELTA`` too."""
        delta, anchor = self._per_row(DELTA), (exit or self._region.exits[-1]).node
        work = self._work(Kind.OVER_KEYS, [exit.result, delta] if exit else [delta], anchor)
        nodes = self._emit(
            ops.attention_gradient, work._replace(output=output, gradients=self._region.gradients), anchor, anchor
        )
        self._meanings[DELTA] = load(nodes[-1], delta.dims, torch.float32)
        if exit:
            self._editor.replace(exit.node, nodes[0])

    def _sum_delta(self, anchor: fx.Node) -> None:
        """Adds a kernel that computes ``DELTA`` from the probabilities and their gradients, as eager does."""
        forward = self._region.forward
        delta = self._per_row(apply("mul", GRADIENT, forward.term))._replace(scale=forward.scale)
        (node,) = self._emit(ops.attention_gradient, self._work(Kind.SUM, [delta], anchor), anchor, anchor)
        self._meanings[DELTA] = load(node, delta.dims, torch.float32)

    def _gradients(self, exits: list[Exit]) -> None:
        anchor = exits[-1].node
        work = self._work(exits[0].kind, [each.result for each in reversed(exits)], anchor)
        for exit, node in zip(reversed(exits), self._emit(ops.attention_gradient, work, anchor, anchor), strict=True):
            self._editor.replace(exit.node, node)

    def _can_share(self, first: Exit, second: Exit) -> bool:
        rows = [set(self._region.rows).intersection(flat(each.result.dims)) for each in (first, second)]
        if not (first.kind is second.kind is Kind.OVER_QUERIES and rows[0] == rows[1]):
            return False
        matrices = filter(None, (first.result.matrix, second.result.matrix))
        sums = sum(self._region.axes.sizes[each.feature] for each in matrices)
        return sums <= WIDEST_SUMS and self._is_ready(second, [first])

    def _is_ready(self, exit: Exit, unfinished: list[Exit]) -> bool:
        """Whether the kernel of ``exit`` reads nothing that is computed from the ``unfinished`` exits."""
        read = [each for each in tensors_in(exit.result) if isinstance(each, fx.Node)]
        earliest = min(each.node for each in unfinished)
        return ancestors(read, lambda node: node >= earliest).keys().isdisjoint(each.node for each in unfinished)

    def _per_row(self, term: Term) -> Result:
        rows = self._region.rows
        return Result(term, tuple((axis,) for axis in rows), torch.float32, tuple(range(len(rows))))

    def _work(self, kind: Kind, results: list[Result], anchor: fx.Node) -> Work:
        region = self._region
        work = Work(kind, region.rows, region.queries, region.keys, tuple(results))
        skips = bool(work.weighted) and all(vanishes_with_probability(each.term) for each in work.weighted)
        if kind is not Kind.FORWARD:
            results = [each._replace(term=each.term.replaced(self._meanings)) for each in results]
        needed = frozenset().union(*(each.term.givens for each in results))
        work = work._replace(
            results=tuple(results),
            scores=region.scores if SCORE in needed else None,
            gradients=region.gradients if GRADIENT in needed else None,
        )
        spans = self._spans(work) if skips else None
        return work._replace(spans=spans, top=self._meanings.get(TOP) if spans else None)

    def _spans(self, work: Work) -> Spans | None:
        if not (masks := self._masks):
            return None
        varying = masks.hides.axes | masks.changes_nothing.axes
        if work.kind is Kind.OVER_QUERIES and not varying.isdisjoint(work.groups):
            return None
        _, walked = work.held_and_walked
        held = tuple(axis for axis in work.rows + work.keys if axis in varying and axis not in walked)
        terms = (masks.hides, masks.hides, masks.changes_nothing)
        results = tuple(
            Result(term, tuple((axis,) for axis in held), torch.int32, tuple(range(len(held)))) for term in terms
        )
        quotient = self._region.candidate.quotient
        nodes = self._emit(ops.attention_spans, Work(Kind.SPANS, held, (), walked, results), quotient, quotient)
        first, end, unchanged = (load(node, results[0].dims, torch.int32) for node in nodes)
        return Spans(first, end, unchanged, masks.neutral)

    def _emit(self, op: Any, work: Work, like: fx.Node, before: fx.Node) -> list[fx.Node]:
        """Adds a call of ``op``, in whose formulas each tensor is named by its number, and returns its results."""
        tensors, region = tensors_in(work), self._region
        work = numbered(work, tensors)
        sizes = [self._editor.size(size) if axis in work.axes else 1 for axis, size in enumerate(region.axes.sizes)]
        arguments = (list(map(self._node_of, tensors)), sizes, work.encoded(), like.meta["val"].device)
        return self._editor.results(op, arguments, like, before, is_shared=op is ops.attention_spans)

    def _node_of(self, tensor: Any) -> fx.Node:
        if tensor not in self._made:
            self._made[tensor] = self._new_node(tensor)
        return self._made[tensor]

    def _new_node(self, tensor: Any) -> fx.Node:
        editor, device = self._editor, self._region.candidate.quotient.meta["val"].device
        if isinstance(tensor, RandomKeys):
            size = [editor.size(self._region.axes.extent(tensor.axes))]
            return editor.call(
                tensor.replaces, aten.randint.low, -(2**31), 2**31, size, dtype=torch.int32, device=device
            )
        if isinstance(tensor, EagerMask):
            return self._eager_mask(tensor.replaces)
        if isinstance(value := tensor.meta["val"], Tensor):
            # Eager lets an op on a GPU read indices and scalars that lie on the CPU. Inductor passes a scalar input of
            # the graph to a kernel by value, and any other such tensor has to be copied to the GPU.
            is_in_reach = value.device == device or (tensor.op == "placeholder" and not value.dim())
            return tensor if is_in_reach else editor.call(tensor, torch.ops.prims.device_put.default, tensor, device)
        kind = NUMBER_TYPES[type(value)]
        return editor.call(
            self._region.candidate.quotient, aten.scalar_tensor.default, tensor, dtype=kind, device=device
        )

    def _eager_mask(self, dropout: Any) -> fx.Node:
        """Lets ``dropout`` draw its mask for a vector of ones, in place of the probabilities.

        The mask depends on the layout of the input, and Inductor would pad the strides of any other shape.
        """
        editor, like = self._editor, dropout.args[0].meta["val"]
        ones = editor.call(
            dropout, aten.full.default, [editor.size(like.numel())], 1, dtype=like.dtype, device=like.device
        )
        dropout.update_arg(0, ones)
        dropout.meta["val"] = tuple(each.new_empty(like.numel()) for each in dropout.meta["val"])
        return editor.call(dropout, operator.getitem, dropout, 1)


def _unmerged(term: Term) -> Term:
    """Keeps a last product in ``term`` from merging, unrounded, with the subtraction of the row's maximum.

    The maximum would then not cancel, and a huge score would overflow. So the product merges with the addition of a
    number that is too small to count. A compiler would drop the addition of a zero.
    """
    if term.op == "where":
        return where(term.args[0], *(_unmerged(each) if each.givens else each for each in term.args[1:]))
    return apply("add", term, torch.finfo(torch.float32).tiny) if term.op in ("mul", "div") else term
