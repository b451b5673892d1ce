"""Proves that a region is plain attention, which SDPA computes with the same meaning."""

from typing import NamedTuple

import sympy
import torch
from torch import Tensor, fx

from inductor_ext.codegen.common.attention import DELTA, GRADIENT, PROBABILITY, SCORE, Kind, Matrix, Result
from inductor_ext.codegen.common.formula import Term, apply, constant, scaled, tensors_in, where
from inductor_ext.lowerings.attention.algebra import ratio, without_scale
from inductor_ext.lowerings.attention.axes import flat, is_same
from inductor_ext.lowerings.attention.region import Region

_ABSORBING = -1e30  # Adding a score to a number below this one changes nothing, so such a fill is an additive mask.
_ZERO = constant(0)


class Plain(NamedTuple):
    """The attention ``softmax(scale * q @ k.mT + mask) @ v``."""

    matrices: tuple[Matrix, Matrix, Matrix]  # These are the queries, the keys and the values.
    scale: float
    mask: Term | None
    is_causal: bool  # A causal mask is not in ``mask``.
    # For each exit of the backward, this holds the number of the matrix whose gradient it is, and a factor.
    gradients: list[tuple[int, float]]


def as_plain(region: Region) -> Plain | None:
    forward, scores, parts = region.forward, region.scores, _scale_and_mask(region.softmax_input)
    assert forward.matrix and forward.precision
    matrices = (scores.of_rows, scores.of_keys, forward.matrix)
    if not parts or parts[0] <= 0 or (forward.term, forward.scale) != (PROBABILITY, 1):
        return None
    # SDPA rounds half-precision probabilities, so it cannot stand for a product that the program computes in float32.
    dtype = forward.dtype
    if any(each.dtype != dtype for each in matrices) or (forward.precision.pieces > 1) != (dtype == torch.float32):
        return None
    scale, mask = parts
    is_causal = _is_causal(mask, region)
    if not (is_causal or all(isinstance(_value(each), Tensor) for each in tensors_in(mask))):
        return None
    # The backward of a causal fill zeroes gradients that are zero already.
    visible = {mask.args[0]: constant(mask.args[1] == _ZERO, torch.bool)} if is_causal else {}
    gradients = [_gradient(region, each.kind, each.result, scale, visible) for each in region.exits[1:]]
    known = [(number, factor) for number, factor in gradients if factor]
    other_mask = None if is_causal or mask == _ZERO else mask
    return Plain(matrices, scale, other_mask, is_causal, known) if known == gradients else None


def _scale_and_mask(term: Term) -> tuple[float, Term] | None:
    inner, scale = without_scale(term)
    if inner == SCORE:
        return scale, _ZERO
    varying = [each for each in inner.operands if each.givens]
    if len(varying) != 1 or not (earlier := _scale_and_mask(varying[0])):
        return None
    operands = [earlier[1] if each.givens else each for each in inner.operands]
    if inner.op == "add" or (inner.op == "sub" and inner.args[0].givens):
        is_first_mask = inner.op == "add" and earlier[1] == _ZERO
        mask = operands[inner.args[0] is varying[0]] if is_first_mask else apply(inner.op, *operands)
    elif inner.op == "where" and any(_is_absorbing(each) for each in inner.args[1:]):
        mask = where(*operands)
    else:
        return None
    is_still_absorbing = scale > 1e-6
    return (earlier[0] * scale, scaled(mask, scale)) if is_still_absorbing else None


def _gradient(
    region: Region, kind: Kind, result: Result, scale: float, assumed: dict[Term, Term]
) -> tuple[int, float | None]:
    """Returns the matrix whose gradient ``result`` would be, and the factor by which it differs from that gradient."""
    scores, gradients = region.scores, region.gradients
    if not gradients or gradients.of_rows.dtype != region.forward.dtype:
        return 0, None
    of_scores = scaled(apply("mul", PROBABILITY, apply("sub", GRADIENT, DELTA)), scale)
    forms = [
        (Kind.OVER_KEYS, scores.of_keys, of_scores, scores.of_rows),
        (Kind.OVER_QUERIES, scores.of_rows, of_scores, scores.of_keys),
        (Kind.OVER_QUERIES, gradients.of_rows, PROBABILITY, gradients.of_keys),
    ]
    for number, (*form, term, matrix) in enumerate(forms):
        if form == [kind, result.matrix] and set(flat(result.dims)) == matrix.element.axes:
            factor = ratio(result.term.replaced(assumed), term)
            return number, factor and factor * result.scale
    return 0, None


def _is_absorbing(term: Term) -> bool:
    return term.number is not None and term.number < _ABSORBING


def _is_causal(mask: Term, region: Region) -> bool:
    """Whether ``mask`` hides from each query exactly the keys that come after it."""
    if mask.op != "where" or _ZERO not in mask.args[1:] or not any(map(_is_absorbing, mask.args[1:])):
        return False
    excess = _excess(mask.args[0])
    hides = 1 - excess if mask.args[1] == _ZERO else excess
    queries, keys = (_integer(Term("position", (dim,), torch.int64)) for dim in (region.queries, region.keys))
    return hides == keys - queries and is_same(*map(region.axes.extent, (region.queries, region.keys)))


def _excess(condition: Term) -> sympy.Expr:
    """Returns an integer that is positive exactly where ``condition`` holds."""
    first, *others = condition.operands or [condition]
    if condition.op in ("logical_not", "bitwise_not"):
        return 1 - _excess(first)
    if condition.op in ("logical_and", "bitwise_and") and True in (first.number, others[0].number):
        return _excess(others[0] if first.number else first)
    if condition.op == "where" and [each.number for each in others] == [True, False]:
        return _excess(first)
    if condition.op in ("gt", "ge", "lt", "le"):
        difference = _integer(first) - _integer(others[0])
        return (difference if condition.op[0] == "g" else -difference) + condition.op.endswith("e") * sympy.S.One
    return sympy.Dummy()


def _integer(term: Term) -> sympy.Expr:
    if term.dtype not in (torch.int32, torch.int64):
        return sympy.Dummy()
    if term.op == "constant":
        return sympy.Integer(term.number)
    if term.op == "load" and isinstance(size := _value(term.args[0]), torch.SymInt):
        return size.node.expr
    if term.op == "position":
        return sympy.Symbol(repr(term.args))
    if term.op in ("add", "sub"):
        return _integer(term.args[0]) + _integer(term.args[1]) * (1 if term.op == "add" else -1)
    return _integer(term.args[0]) if term.op == "cast" else sympy.Dummy()


def _value(loaded: object) -> object:
    return loaded.meta["val"] if isinstance(loaded, fx.Node) else None
