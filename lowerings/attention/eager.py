"""Computes the work of a kernel with ATen, on whole tensors. This is what our ops mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.codegen.common.attention import (
    DELTA,
    GRADIENT,
    INVERSE_TOTAL,
    LOG_TOTAL,
    PROBABILITY,
    SCORE,
    TOP,
    Kind,
    Matrix,
    Result,
    Work,
    decoded,
)
from inductor_ext.codegen.common.formula import Dim, Dims, Term


class Space:
    """Holds each value as a tensor with a dimension for each axis, of size one unless the value varies along it."""

    def __init__(self, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> None:
        self._tensors, self._sizes, self._device = tensors, sizes, device
        self.known: dict[Term, Tensor] = {}

    def __call__(self, term: Term) -> Tensor:
        if term not in self.known:
            self.known[term] = self._compute(term).to(term.dtype)
        return self.known[term]

    def stored(self, load: Term) -> Tensor:
        """Returns the value of a load in the type in which it lies in memory."""
        number, *dims = load.args
        tensor = self._tensors[number].to(self._device)
        if not load.operands:
            return self.spread(tensor, tuple(dims))
        return tensor[tuple(self(each) if isinstance(each, Term) else self.position(each) for each in dims)]

    def spread(self, tensor: Tensor, dims: Dims) -> Tensor:
        """Returns a view of ``tensor`` with a dimension for each axis."""
        axes = [axis for dim in dims for axis in dim]
        axes += [axis for axis in range(len(self._sizes)) if axis not in axes]
        shape = [self._sizes[axis] if any(axis in dim for dim in dims) else 1 for axis in axes]
        return tensor.reshape(shape).permute([axes.index(axis) for axis in range(len(axes))])

    def arranged(self, value: Tensor, dims: Dims) -> Tensor:
        """Does the reverse of ``spread``, and broadcasts the value along the axes of ``dims`` that it lacks."""
        axes = [axis for dim in dims for axis in dim]
        value = value.expand([size if axis in axes else 1 for axis, size in enumerate(self._sizes)])
        axes += [axis for axis in range(len(self._sizes)) if axis not in axes]
        return value.permute(axes).reshape([self.extent(dim) for dim in dims])

    def extent(self, dim: Dim) -> int:
        return math.prod(self._sizes[axis] for axis in dim)

    def position(self, dim: Dim) -> Tensor:
        return self.spread(torch.arange(self.extent(dim), device=self._device), (dim,))

    def dot(self, first: Matrix, second: Matrix) -> Tensor:
        return (self(first.element) * self(second.element)).sum(first.feature, keepdim=True)

    def _compute(self, term: Term) -> Tensor:
        first, *rest = term.args
        if term.op == "constant":
            return torch.full([1] * len(self._sizes), first, dtype=term.dtype, device=self._device)
        if term.op == "position":
            return self.position(first)
        if term.op == "load":
            return self.stored(term)
        if term.op in ("cast", "rounded"):
            return self(first).to(*rest or [term.dtype])
        operands: list[Any] = [self(each) if isinstance(each, Term) else each for each in term.args]
        return getattr(torch.ops.aten, term.op.removeprefix("half_"))(*operands, **dict(term.options))


def empty_results(tensors: Sequence[Tensor], sizes: Sequence[int], text: str, device: torch.device) -> list[Tensor]:
    return [
        torch.empty_permuted(
            [math.prod(sizes[axis] for axis in dim) for dim in each.dims], each.order, dtype=each.dtype, device=device
        )
        for each in decoded(text).results
    ]


def results(tensors: Sequence[Tensor], sizes: Sequence[int], text: str, device: torch.device) -> list[Tensor]:
    work, space = decoded(text), Space(tensors, sizes, device)
    for term, product in ((SCORE, work.scores), (GRADIENT, work.gradients)):
        if product:
            space.known[term] = space.dot(product.of_rows, product.of_keys)
    if work.output and work.gradients:
        space.known[DELTA] = space.dot(work.output, work.gradients.of_rows)
    if work.softmax:
        _add_softmax(work, space)
    values = _spans(work, space) if work.kind is Kind.SPANS else [_summed(each, space) for each in work.results]
    outputs = empty_results(tensors, sizes, text, device)
    return [out.copy_(space.arranged(value, each.dims)) for out, value, each in zip(outputs, values, work.results)]


def _add_softmax(work: Work, space: Space) -> None:
    assert work.softmax
    inputs = space(work.softmax.input)
    sink = space(work.softmax.sink) if work.softmax.sink else inputs.new_tensor(-math.inf)
    top = inputs.amax(work.keys, keepdim=True).maximum(sink).clamp_min(torch.finfo(torch.float32).min)
    total = (inputs - top).exp().sum(work.keys, keepdim=True) + (sink - top).exp()
    total = total.where(total != 0, math.inf) if work.softmax.is_safe else total
    space.known |= {
        TOP: top,
        LOG_TOTAL: total.log2(),
        INVERSE_TOTAL: 1 / total,
        PROBABILITY: (inputs - top).exp() / total,
    }


def _summed(result: Result, space: Space) -> Tensor:
    value = space(result.term) * (space(result.matrix.element) if result.matrix else 1) * result.scale
    summed = [axis for axis in range(value.dim()) if not any(axis in dim for dim in result.dims)]
    return value.sum(summed, keepdim=True) if summed else value


def _spans(work: Work, space: Space) -> list[Tensor]:
    hides, _, is_unchanged = (space(each.term) for each in work.results)
    position, length = space.position(work.keys), space.extent(work.keys)
    first, end = position.where(~hides, length), (position + 1).where(~hides, 0)
    if not work.keys:
        return [first, end, is_unchanged]
    unchanged = is_unchanged & (position >= 0)
    return [first.amin(work.keys, True), end.amax(work.keys, True), unchanged.sum(work.keys, True)]
