"""Gives each work-item that owns its rows a vector of them, and declares the vector's coordinates."""

import abc
from typing import Protocol

import sympy
from torch._inductor.utils import IndentedBuffer, sympy_index_symbol, sympy_product
from torch.utils._sympy.functions import FloorDiv

from inductor_ext.codegen.clike.grid import FAST
from inductor_ext.codegen.clike.mapping import Mapping
from inductor_ext.codegen.common.arithmetic import ceil_div, is_multiple, ravel

VECTOR = sympy_index_symbol("xvector")  # This is the number of the work-item's vector.
_RUN, _IN_RUN, _BAND, _IN_BAND = map(sympy_index_symbol, ("xrun", "xin_run", "xband", "xin_band"))
_START = sympy.Symbol("xstart", integer=True)  # Unlike the others, it can be negative.
_BAND_WIDTH = 8  # In a transposing kernel, this many neighbouring work-items lie across the vectors.

Dims = dict[sympy.Symbol, sympy.Expr]


class Writer(Protocol):
    """The part of the grid that a vector needs to declare its coordinates."""

    ranges: Dims

    def printed(self, index: sympy.Expr) -> str: ...
    def unravel(self, code: IndentedBuffer, flat: sympy.Expr, dims: Dims) -> None: ...


class Vectors(abc.ABC):
    """The components of a vector differ only in the coordinate ``along``. A *run* is a line along that dimension."""

    closing: tuple[str, ...] = ()  # These lines end the scopes that ``place`` opens.

    def __init__(self, dims: Dims, width: int, along: sympy.Symbol | None) -> None:
        self._dims, self._width, self._along = dims, width, along
        self._others = {variable: size for variable, size in dims.items() if variable != along}
        self._length = dims.get(along, sympy.S.One)
        # If this is false, the variables ``is_live0`` and so on tell which components exist.
        self.are_whole = is_multiple(self._length, width)

    @property
    def count(self) -> sympy.Expr:
        return ceil_div(sympy_product(self._dims.values()), self._width)

    @abc.abstractmethod
    def place(self, code: IndentedBuffer, grid: Writer) -> None:
        """Declares the coordinates of the vector with the number ``VECTOR``."""

    @abc.abstractmethod
    def component(self, number: int) -> Dims:
        """Returns what takes the place of the grid's variables in the indices of one component."""

    def _declare_liveness(self, code: IndentedBuffer, grid: Writer) -> None:
        for number in range(self._width) if not self.are_whole else ():
            position, length = map(grid.printed, (self.component(number)[self._along], self._length))
            code.writeline(f"let is_live{number} = natural_t({position}) < natural_t({length});")


class _Whole(Vectors):
    """Vectors that follow each other in the order of the rows, where each lies within one run."""

    def place(self, code: IndentedBuffer, grid: Writer) -> None:
        own = {_IN_RUN: FloorDiv(self._length, self._width)} if self._along else {}
        grid.unravel(code, VECTOR, self._others | own)

    def component(self, number: int) -> Dims:
        along = {self._along: self._width * _IN_RUN + number} if self._along else {}
        return {FAST: self._width * VECTOR + number} | along


class _Crossing(Vectors):
    """Vectors that follow each other in the order of the rows, and so may cross from one run into the next.

    Such a vector is computed once for each run that it touches. The components in the other runs are not live then.
    """

    closing = ("}",)

    def place(self, code: IndentedBuffer, grid: Writer) -> None:
        first, runs = self._width * VECTOR, sympy_product(self._others.values())
        grid.ranges |= {_START: self._length, _RUN: runs}
        start = grid.printed(first - _RUN * self._length)
        is_touched = f"{_RUN} < {grid.printed(runs)} && {start} > {-self._width}"
        code.writeline(
            f"for (var {_RUN} = index_t({grid.printed(FloorDiv(first, self._length))}); {is_touched}; {_RUN}++) {{"
        )
        grid.unravel(code, _RUN, self._others)
        code.writeline(f"let {_START} = {start};")
        self._declare_liveness(code, grid)

    def component(self, number: int) -> Dims:
        return {FAST: self._width * VECTOR + number, self._along: _START + number}


class _Transposing(Vectors):
    """Vectors in a kernel whose stores are adjacent along one dimension, and whose loads are along another.

    The vectors lie along one of the two. Neighbouring work-items form a *band* across the other, so that both the loads
    and the stores move whole sectors of memory.
    """

    def __init__(self, dims: Dims, width: int, along: sympy.Symbol, across: sympy.Symbol) -> None:
        super().__init__(dims, width, along)
        self._across = across
        self._own = {variable: size for variable, size in self._others.items() if variable != across} | {
            _BAND: ceil_div(dims[across], _BAND_WIDTH),
            _IN_RUN: ceil_div(dims[along], width),
            _IN_BAND: sympy.Integer(_BAND_WIDTH),
        }

    @property
    def count(self) -> sympy.Expr:
        return sympy_product(self._own.values())

    def place(self, code: IndentedBuffer, grid: Writer) -> None:
        grid.unravel(code, VECTOR, self._own)
        code.writeline(f"let {self._across} = {_BAND} * {_BAND_WIDTH} + {_IN_BAND};")
        code.writeline(f"if ({self._across} >= {grid.printed(self._dims[self._across])}) {{ return; }}")
        self._declare_liveness(code, grid)

    def component(self, number: int) -> Dims:
        along = {self._along: self._width * _IN_RUN + number}
        return along | {FAST: sympy.expand(ravel(list(self._dims), list(self._dims.values())).xreplace(along))}


def vectors_of(dims: Dims, mapping: Mapping) -> Vectors:
    variables = list(dims)
    if mapping.transposes:
        return _Transposing(dims, mapping.vector, *(variables[dim] for dim in mapping.transposes))
    if mapping.vector == 1:
        return _Whole(dims, 1, None)
    kind = _Whole if is_multiple(dims[variables[-1]], mapping.vector) else _Crossing
    return kind(dims, mapping.vector, variables[-1])
