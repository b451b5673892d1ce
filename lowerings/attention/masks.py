"""Finds the masks in the input of a softmax, so that kernels can skip the blocks that those masks hide."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from inductor_ext.codegen.common.attention import HIDING_ADDEND, HIDING_FILL
from inductor_ext.codegen.common.formula import Term, apply, compare, constant, tensors_in, where
from inductor_ext.lowerings.attention import sinks
from inductor_ext.lowerings.attention.algebra import without_scale
from inductor_ext.lowerings.attention.region import Region
from inductor_ext.lowerings.attention.sides import EagerMask, RandomKeys

_FEWEST_KEYS = 256  # With fewer keys, finding the hidden blocks takes longer than walking them.
_NEVER = constant(False, torch.bool)


class Masks(NamedTuple):
    hides: Term  # This says whether a key is hidden from a query, whatever their score.
    neutral: tuple[tuple[Term, Term], ...]  # Each mask comes with the value that it has where it changes nothing.

    @property
    def changes_nothing(self) -> Term:
        tests = [compare("eq", mask, value) for mask, value in self.neutral]
        return functools.reduce(functools.partial(apply, "logical_and"), tests)


def masks_in(region: Region) -> Masks | None:
    """Returns the masks that are worth scanning."""
    keys, heads = region.axes.extent(region.keys), [axis for axis in region.rows if axis not in region.queries][-1:]

    def is_cheap_to_scan(mask: Term) -> bool:
        """Whether the heads share ``mask``. What differs between heads is usually a bias, and hides nothing."""
        is_plain = not any(isinstance(each, (RandomKeys, EagerMask)) for each in tensors_in(mask))
        return is_plain and mask.axes.isdisjoint(heads) and not mask.axes.isdisjoint(region.keys)

    is_short = isinstance(keys, int) and keys < _FEWEST_KEYS
    return None if is_short else _masks_of(sinks.separated(region.softmax_input)[0], is_cheap_to_scan)


def _masks_of(softmax_input: Term, is_cheap_to_scan: Callable[[Term], bool]) -> Masks | None:
    neutral: dict[Term, Term] = {}

    def hides(term: Term, limit: float) -> Term:
        """Returns a condition under which ``term`` is certain to be at or below ``limit``."""
        inner, scale = without_scale(term)
        if inner is not term:
            return hides(inner, limit / scale) if scale > 0 else _NEVER
        if term.op not in ("where", "add", "sub") or sum(bool(each.givens) for each in term.args) != 1:
            return _NEVER
        *condition, first, second = term.args
        scores, other = (first, second) if first.givens else (second, first)
        if not scores.givens or (term.op == "sub" and scores is second):
            return _NEVER
        if condition:
            return filled(condition[0], scores is first, other, hides(scores, limit), limit)
        limit = min(limit, HIDING_ADDEND)
        return added(other, term.op == "sub", hides(scores, limit), limit)

    def filled(condition: Term, keeps_if_true: bool, fill: Term, otherwise: Term, limit: float) -> Term:
        if not (is_cheap_to_scan(condition) and not fill.axes and _bounds(fill)[0] <= limit):
            return otherwise if _bounds(fill)[1] <= limit else _NEVER
        neutral[condition] = constant(keeps_if_true, torch.bool)
        is_low = compare("le", fill, limit)
        return where(condition, otherwise, is_low) if keeps_if_true else where(condition, is_low, otherwise)

    def added(mask: Term, is_subtracted: bool, otherwise: Term, limit: float) -> Term:
        addend = apply("neg", mask) if is_subtracted else mask
        if _bounds(addend)[0] > limit:
            return otherwise
        if is_cheap_to_scan(mask):
            neutral[mask] = constant(0, mask.dtype)
            return apply("logical_or", otherwise, compare("le", addend, limit))
        for each in mask.operands if mask.op == "add" else ():  # A bias and a mask may have been added beforehand.
            otherwise = added(each, is_subtracted, otherwise, limit)
        return otherwise

    hidden = hides(softmax_input, HIDING_FILL)
    return Masks(hidden, tuple(neutral.items())) if hidden.axes else None


def _bounds(term: Term) -> tuple[float, float]:
    """Returns numbers between which ``term`` is known to lie."""
    if term.op == "constant" and not math.isnan(term.number):
        return term.number, term.number
    if term.dtype == torch.bool:
        return 0, 1
    if term.op == "position":
        return 0, 2**24
    if term.op in ("cast", "rounded", "where", "neg", "abs", "add", "sub", "mul"):
        (low, high), *others = map(_bounds, term.operands[term.op == "where" :])
        match term.op, others:
            case "neg", _:
                corners = [-low, -high]
            case "abs", _:
                corners = [0, abs(low), abs(high)]
            case "where", [other]:
                corners = [low, high, *other]
            case "add", [other]:
                corners = [low + other[0], high + other[1]]
            case "sub", [other]:
                corners = [low - other[1], high - other[0]]
            case "mul", [other]:
                corners = [a * b for a in (low, high) for b in other]
            case _:
                corners = [low, high]
        if not any(map(math.isnan, corners)):
            return min(corners), max(corners)
    return -math.inf, math.inf
