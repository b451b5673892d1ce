"""Helpers for the loads of a tile kernel: their addresses, and the values of their masked lanes."""

from collections.abc import Set
from typing import NamedTuple

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.loop_body import LoopBody
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, symbol_is_type

# Lanes may run this far past the end of a tensor. They are masked, but their indices must not wrap around.
OVERHANG = 1 << 20
_SIZE_SYMBOLS = (SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT)


class Padding(NamedTuple):
    """Says which value the lanes get for which the mask ``inside`` is false."""

    inside: str | None
    value: float

    def applied(self, tile: str) -> str:
        return f"tl.where({self.inside}, {tile}, {constant_repr(self.value)})" if self.inside else tile


def loop_body_of(source: ir.IRNode) -> LoopBody:
    """Returns the operations that compute one element of ``source``, with a variable for each of its dimensions."""
    (variables,), ranges = dependencies.index_vars_no_squeeze(source.get_size(), prefix="q")
    return LoopBody(source.make_loader(), [variables], ranges, variables, [])


def plain_index(read: dependencies.MemoryDep) -> sympy.Expr:
    """Returns the index of ``read`` as a kernel writes it, without the divisions of reshapes that undo each other."""
    return V.graph.sizevars.simplify_with_ranges(read.index, read.ranges)


def load_can_pad(body: LoopBody, padding: float) -> bool:
    """Whether ``body`` only loads one element, and casts it through types that all hold ``padding``."""
    calls = [node for node in body.get_nodes() if node.op == "call_method"]
    loads = [V.graph.get_dtype(node.args[1]) for node in calls if node.target == "load"]
    casts = [node.args[2] for node in calls if node.target == "to_dtype"]
    holds_padding = padding == 0 or all(each.is_floating_point for each in loads + casts)
    return len(loads) == 1 and len(calls) == 1 + len(casts) and holds_padding


def split_offset(index: sympy.Expr, steps: Set[sympy.Symbol]) -> tuple[sympy.Expr, list[sympy.Expr]]:
    """Splits an offset into the part that varies between lanes, and the terms that are added to the pointer after it.

    The steps of an unrolled loop then share their first sum, and a constant term becomes the load's immediate offset.
    So does a term in ``steps``, which are constants in each register. Large negative terms stay in the first sum, which
    could overflow without them.
    """
    constant, rest = index.as_coeff_Add()
    sizes = [term for term in sympy.Add.make_args(rest) if is_size(term) and term.is_nonnegative]
    stepped = [term for term in sympy.Add.make_args(rest) if term.free_symbols and term.free_symbols <= steps]
    late = sympy.Add(*sizes), sympy.Add(*stepped), constant
    shared = [each for each in late if each != 0 and not (each.is_number and each < -OVERHANG)]
    return index - sympy.Add(*shared), shared


def is_size(term: sympy.Expr) -> bool:
    return all(symbol_is_type(symbol, _SIZE_SYMBOLS) for symbol in term.free_symbols)
