"""Formulas, which describe pointwise code as data, so that an op of ours can carry the user's code into its kernel.

A formula is a tree of terms. It is defined over a set of numbered *axes*, and a tensor says for each of its dimensions
which axes that dimension runs over, slowest first. So a formula has no reshapes and no permutations.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_ext._core.dtypes import compute_dtype

Dim = tuple[int, ...]
Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Term:
    """One value of a formula. Half-precision values have the type float32, in which kernels compute them.

    ``op`` is the name of a pointwise ATen op, or one of these:

    - ``constant``: the number in ``args``.
    - ``position``: the position along the dimension in ``args``, which is what ``arange`` gives.
    - ``load``: an element of the tensor ``args[0]``. Each further argument is a dimension, or a term for an index.
    - ``cast``: its argument, converted to ``dtype``.
    - ``rounded``: its first argument, rounded to the half-precision type that is its second.
    - ``half_tanh``: a ``tanh`` whose result eager rounds to half precision.
    - ``given``: a value that the kernel itself provides, under the name in ``args``.
    """

    op: str
    args: tuple[Any, ...]
    dtype: torch.dtype
    options: tuple[tuple[str, Any], ...] = ()  # These are the keyword arguments of the ATen op.

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Term, (self.op, self.args, self.dtype, self.options)  # A hash holds in one process only.

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.dtype))

    @property
    def operands(self) -> list["Term"]:
        return [each for each in self.args if isinstance(each, Term)]

    @functools.cached_property
    def parts(self) -> tuple["Term", ...]:
        """All the terms that this one is computed from, each after its operands, and then this one."""
        return (*dict.fromkeys(part for each in self.operands for part in each.parts), self)

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The axes along which its loads and positions vary."""
        own = [axis for each in self.args if isinstance(each, tuple) for axis in each]
        return frozenset(own).union(*(each.axes for each in self.operands))

    @functools.cached_property
    def givens(self) -> frozenset["Term"]:
        return frozenset(part for part in self.parts if part.op == "given")

    @property
    def number(self) -> Any:
        """Its value if it is a constant, and else None."""
        return self.args[0] if self.op == "constant" else None

    def replaced(self, changes: Mapping["Term", "Term"]) -> "Term":
        return self.rewritten(lambda term: changes.get(term, term))

    def rewritten(self, change: Callable[["Term"], "Term"]) -> "Term":
        """Applies ``change`` to each part, after the operands of that part have been changed."""
        done: dict[Term, Term] = {}
        for part in self.parts:
            args = tuple(done[each] if isinstance(each, Term) else each for each in part.args)
            done[part] = change(Term(part.op, args, part.dtype, part.options))
        return done[self]


def given(name: str) -> Term:
    return Term("given", (name,), torch.float32)


def constant(value: Any, dtype: torch.dtype = torch.float32) -> Term:
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return Term("constant", (kind(value),), compute_dtype(dtype))


def load(tensor: Any, dims: tuple[Dim | Term, ...], dtype: torch.dtype) -> Term:
    return Term("load", (tensor, *dims), compute_dtype(dtype))


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == compute_dtype(dtype):
        return term
    return constant(term.number, dtype) if term.op == "constant" else Term("cast", (term,), compute_dtype(dtype))


def apply(op: str, first: Term, *others: Term | float) -> Term:
    """Returns an op on operands of one type, whose result has that type too."""
    return Term(op, _with_constants(first, others), first.dtype)


def compare(op: str, first: Term, second: Term | float) -> Term:
    return Term(op, _with_constants(first, [second]), torch.bool)


def where(condition: Term, chosen: Term, other: Term) -> Term:
    return Term("where", (condition, chosen, other), chosen.dtype)


def scaled(term: Term, factor: float) -> Term:
    return term if factor == 1 else apply("mul", term, factor)


def _with_constants(first: Term, others: Any) -> tuple[Term, ...]:
    return first, *(each if isinstance(each, Term) else constant(each, first.dtype) for each in others)


def terms_in(holder: Any) -> Iterator[Term]:
    """Yields the formulas in nested tuples."""
    if isinstance(holder, Term):
        yield holder
    elif isinstance(holder, tuple):
        for each in holder:
            yield from terms_in(each)


def loads_in(holder: Any) -> list[Term]:
    """Returns the loads of the formulas in nested tuples."""
    return list(dict.fromkeys(part for term in terms_in(holder) for part in term.parts if part.op == "load"))


def tensors_in(holder: Any) -> list[Any]:
    return list(dict.fromkeys(each.args[0] for each in loads_in(holder)))


def numbered(holder: Any, tensors: Sequence[Any]) -> Any:
    """Returns nested tuples in whose formulas each tensor is named by its position in ``tensors``."""

    def renamed(term: Term) -> Term:
        return Term("load", (tensors.index(term.args[0]), *term.args[1:]), term.dtype) if term.op == "load" else term

    return _with_terms(holder, renamed)


def _with_terms(holder: Any, change: Callable[[Term], Term]) -> Any:
    """Returns nested tuples, named or not, with ``change`` applied to each part of each of their formulas."""
    if isinstance(holder, Term):
        return holder.rewritten(change)
    if not isinstance(holder, tuple):
        return holder
    members = [_with_terms(each, change) for each in holder]
    return type(holder)(*members) if hasattr(holder, "_fields") else tuple(members)
