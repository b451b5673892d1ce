"""Arithmetic on sizes and indices that every code generator shares."""

import math
from collections.abc import Sequence

import sympy
import torch
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

_UNKNOWN_SIZE = 64  # This stands in for a size that depends on the data, and so has no example value.


def hint(size: sympy.Expr | int) -> int:
    """Returns a typical value of ``size``. It adds no guard, so the result may decide speed but never correctness."""
    return V.graph.sizevars.optimization_hint(size, fallback=_UNKNOWN_SIZE)


def traced_hint(size: torch.SymInt | int) -> int:
    """Does what ``hint`` does, for a size or a stride of a tensor that is being traced."""
    return size if isinstance(size, int) else int(size.node.hint or _UNKNOWN_SIZE)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def ceil_div(dividend: sympy.Expr | int, divisor: sympy.Expr | int) -> sympy.Expr:
    return FloorDiv(sympy.sympify(dividend + divisor - 1), sympy.sympify(divisor))


def is_multiple(size: sympy.Expr, of: int) -> bool:
    """Whether ``of`` is known to divide ``size``. It adds no guard."""
    return V.graph.sizevars.statically_known_multiple_of(size, of)


def known_divisor(index: sympy.Expr, multiple: int) -> int:
    """Returns the largest divisor of ``multiple`` that divides ``index`` for all values of its variables."""
    return math.gcd(multiple, *(int(term.as_coeff_Mul()[0]) for term in sympy.Add.make_args(index)))


def unravel(flat: sympy.Expr, sizes: Sequence[sympy.Expr], order: Sequence[int]) -> list[sympy.Expr]:
    """Returns the coordinates of position ``flat``, when the dimensions lie in ``order``, slowest first."""
    coordinates = [sympy.S.Zero] * len(sizes)
    varying = [dim for dim in order if sizes[dim] != 1]
    stride = sympy.S.One
    for dim in reversed(varying):
        coordinates[dim] = FloorDiv(flat, stride) if dim == varying[0] else ModularIndexing(flat, stride, sizes[dim])
        stride *= sizes[dim]
    return coordinates


def ravel(coordinates: Sequence[sympy.Expr], sizes: Sequence[sympy.Expr]) -> sympy.Expr:
    """Returns the flat position of ``coordinates``, of which the first varies slowest."""
    flat = sympy.S.Zero
    for coordinate, size in zip(coordinates, sizes, strict=True):
        flat = flat * size + coordinate
    return flat


def regroup(
    coordinates: Sequence[sympy.Expr], sizes: Sequence[sympy.Expr], new_sizes: Sequence[sympy.Expr]
) -> list[sympy.Expr]:
    """Returns the coordinates of the same element after a reshape to ``new_sizes``.

    Each depends on as few of the old coordinates as it can, so a dimension that the reshape keeps needs no division.
    """
    for new in range(1, len(new_sizes)):
        for old in range(len(sizes), -1, -1):
            if V.graph.sizevars.statically_known_equals(sympy_product(sizes[:old]), sympy_product(new_sizes[:new])):
                outer = regroup(coordinates[:old], sizes[:old], new_sizes[:new])
                return outer + regroup(coordinates[old:], sizes[old:], new_sizes[new:])
    varying = [dim for dim, size in enumerate(sizes) if size != 1]
    flat = ravel([coordinates[dim] for dim in varying], [sizes[dim] for dim in varying])
    return unravel(flat, new_sizes, range(len(new_sizes)))
