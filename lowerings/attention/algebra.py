"""Proves facts about formulas by treating them as polynomials, in which all that is not arithmetic is an unknown."""

import math

import sympy
import torch

from inductor_ext.codegen.common.attention import PROBABILITY
from inductor_ext.codegen.common.formula import Term


def polynomial(term: Term) -> sympy.Expr:
    done: dict[Term, sympy.Expr] = {}
    for part in term.parts:
        done[part] = _polynomial(part, [done[each] for each in part.operands])
    return done[term]


def _polynomial(term: Term, operands: list[sympy.Expr]) -> sympy.Expr:
    if term.op == "constant" and math.isfinite(term.number):
        return sympy.Rational(float(term.number))
    if not term.operands:
        return sympy.Symbol(repr(term))
    if term.dtype.is_floating_point and not term.options:
        match term.op, operands:
            case "add", [a, b]:
                return a + b
            case "sub", [a, b]:
                return a - b
            case "mul", [a, b]:
                return a * b
            case "div", [a, b]:
                return a / b
            case "neg", [a]:
                return -a
            case "where", [condition, a, b]:
                return condition * a + (1 - condition) * b
    others = [each for each in term.args if not isinstance(each, Term)]
    return sympy.Function(repr((term.op, others, term.dtype, term.options)))(*operands)


def ratio(term: Term, other: Term) -> float | None:
    """Returns the number by which ``other`` has to be multiplied to give ``term``, if there is one."""
    first, second = (sympy.expand(polynomial(each)) for each in (term, other))
    if second == 0:
        return None
    number, unknowns = sympy.Add.make_args(second)[0].as_coeff_Mul()
    factor = first.as_coefficients_dict()[unknowns] / number
    return float(factor) if factor != 0 and sympy.expand(first - factor * second) == 0 else None


def vanishes_with_probability(term: Term) -> bool:
    """Whether ``term`` is zero wherever the probability is, so that blocks of such probabilities can be skipped."""
    return bool(polynomial(term).xreplace({polynomial(PROBABILITY): sympy.S.Zero}) == 0)


def factors_of(term: Term, unknown: Term) -> list[Term] | None:
    """If ``term`` is ``unknown`` times or divided by terms that hold no given value, returns those terms."""
    if term == unknown:
        return []
    varying = [each for each in term.operands if each.givens]
    is_multiple = term.op == "mul" or (term.op == "div" and not term.options and not term.args[1].givens)
    inner = factors_of(varying[0], unknown) if is_multiple and len(varying) == 1 else None
    return None if inner is None else [*inner, *(each for each in term.operands if not each.givens)]


def without_scale(term: Term) -> tuple[Term, float]:
    """Splits off the constant factors that are applied last, which a kernel can apply once to a whole sum."""
    if term.dtype == torch.float32 and term.op in ("mul", "div") and not term.options:
        for other, factor in (term.args, term.args[::-1])[: 2 if term.op == "mul" else 1]:
            if factor.number and math.isfinite(factor.number):
                inner, scale = without_scale(other)
                return inner, scale * (factor.number if term.op == "mul" else 1 / factor.number)
    return term, 1.0
