"""What all attention kernels do with tiles: place them, load them, multiply them, and run formulas on them.

A tile of the score space has a block of queries along one dimension and a block of keys along the other. A tile of a
matrix has one of those blocks along its first dimension, and a *chunk* of the features along its second.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import sympy_product, triton_type
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.codegen.common.arithmetic import ceil_div, unravel
from inductor_ext.codegen.common.attention import Matrix, Precision, Product
from inductor_ext.codegen.common.evaluation import Evaluation
from inductor_ext.codegen.common.formula import Dim, Term
from inductor_ext.codegen.common.target import TritonTarget
from inductor_ext.codegen.triton.attention.plan import feature_chunks
from inductor_ext.codegen.triton.tile.kernel import TileKernel, all_of
from inductor_ext.codegen.triton.tile.loads import Padding

Pieces = list[str]  # These tiles add up to one tile of a wider type. The largest comes first.


@dataclass(frozen=True)
class Inputs:
    """What a kernel reads. Formulas name each of the ``tensors`` by its number."""

    device: torch.device
    tensors: Sequence[ir.Pointwise]
    sizes: Sequence[sympy.Expr]  # It holds the size of each axis.
    # A matrix that is read many times may have been cut into its bfloat16 pieces beforehand.
    pieces: Mapping[int, Sequence[ir.Pointwise]] = field(default_factory=dict)
    # These tensors have room for a whole last block along some axes, so their loads need no mask there.
    padded: Mapping[int, Dim] = field(default_factory=dict)
    # These tensors hold indices that have been checked already, and that count from the start of their dimension.
    checked_indices: Collection[int] = ()

    @property
    def sources(self) -> list[ir.Pointwise]:
        return [*self.tensors, *(piece for pieces in self.pieces.values() for piece in pieces)]

    def extent(self, dim: Dim) -> sympy.Expr:
        return sympy_product([self.sizes[axis] for axis in dim])

    def point(self, flat: sympy.Expr, dim: Dim) -> dict[int, sympy.Expr]:
        """Returns the coordinate along each axis of ``dim``, for the position ``flat`` along ``dim``."""
        return dict(zip(dim, unravel(flat, [self.sizes[axis] for axis in dim], range(len(dim)))))


@dataclass(frozen=True)
class Place:
    """The coordinates of a tile along some axes, and the masks of the variables in those coordinates."""

    point: Mapping[int, sympy.Expr] = field(default_factory=dict)
    masks: Mapping[sympy.Symbol, str | None] = field(default_factory=dict)

    def __or__(self, other: "Place") -> "Place":
        return Place({**self.point, **other.point}, {**self.masks, **other.masks})

    @property
    def inside(self) -> str | None:
        return all_of(*self.masks.values())


class Lanes:
    """Some axes, which a tile spans in blocks of ``width`` positions."""

    def __init__(self, k: TileKernel, inputs: Inputs, axes: Dim, width: int) -> None:
        self._k, self._inputs = k, inputs
        self.axes, self.width, self.length = axes, width, inputs.extent(axes)
        self.blocks = ceil_div(self.length, width)
        self.has_tail = not (self.length.is_number and self.length % width == 0)
        self._lanes = [k.index("lane", k.arange(width, dim, 2)) for dim in (0, 1)]

    def at(self, block: sympy.Expr, dim: int, is_whole: bool = False) -> Place:
        """Returns the place of a block that lies along the tile's dimension ``dim``."""
        k, lane = self._k, self._lanes[dim]
        position = k.index("place", block * self.width + lane)
        inside = k.let("inside", f"{position} < {k.text(self.length)}") if self.has_tail and not is_whole else None
        point = self._aligned_point(block, lane) or self._inputs.point(position, self.axes)
        return Place(point, {lane: inside, position: inside})

    def in_every_block(self, dim: int) -> Place:
        """Returns the coordinates that are the same in all blocks."""
        block = sympy.Dummy(integer=True, nonnegative=True)
        point = self._aligned_point(block, self._lanes[dim])
        return Place({axis: at for axis, at in point.items() if not at.has(block)})

    def _aligned_point(self, block: sympy.Expr, lane: sympy.Symbol) -> dict[int, sympy.Expr]:
        """If the inner axes tile a block, or blocks tile them, keeps the block and the lane in separate coordinates.

        A bias that is split over the rows and columns of an image then takes one short load for each block.
        """
        point = self._inputs.point
        for split in reversed(range(1, len(self.axes))):
            outer, inner = self.axes[:split], self.axes[split:]
            if not (extent := self._inputs.extent(inner)).is_number:
                break
            if extent % self.width == 0:
                blocks = extent // self.width
                start = ModularIndexing(block, 1, blocks) * self.width
                return point(FloorDiv(block, blocks), outer) | point(start + lane, inner)
            if self.width % extent == 0:
                start = block * (self.width // extent)
                return point(start + FloorDiv(lane, extent), outer) | point(ModularIndexing(lane, 1, extent), inner)
        return {}


class Tiles:
    """Writes the code for the tiles at one place. It remembers them, for itself and for the places inside it."""

    def __init__(self, k: TileKernel, inputs: Inputs, place: Place) -> None:
        self.k, self.inputs, self.place = k, inputs, place
        self._values: dict[Term, Any] = {}
        self._matrices: dict[tuple[Matrix, Precision], list[Pieces]] = {}
        self._chunks: dict[int, list[tuple[int, Place]]] = {}

    def within(self, place: Place) -> "Tiles":
        inner = Tiles(self.k, self.inputs, self.place | place)
        inner._values, inner._matrices, inner._chunks = dict(self._values), dict(self._matrices), dict(self._chunks)
        return inner

    def give(self, term: Term, tile: str) -> None:
        """Makes formulas take the value of ``term`` from a tile in registers."""
        self._values[term] = self.k.register(self.k.let("given", tile))

    def assume(self, term: Term, value: Term) -> None:
        self._values[term] = self._evaluation(self.place)(value)

    def compute(self, term: Term, shape: Sequence[int]) -> str:
        self.k.mask_operations(self.place.masks)
        return self.k.let("value", self.k.broadcast(str(self._evaluation(self.place)(term)), shape))

    def compute_ahead(self, terms: Sequence[Term]) -> None:
        """Computes the parts of ``terms`` that this place already decides, so that no loop computes them again."""
        self.k.mask_operations(self.place.masks)
        pending, seen = list(reversed(terms)), set(self._values)
        while pending:
            if (term := pending.pop()) in seen or term.op == "constant":
                continue
            seen.add(term)
            if term.axes <= self.place.point.keys() and term.givens <= self._values.keys():
                self._evaluation(self.place)(term)
            else:
                pending += reversed(term.operands)

    def chunks(self, feature: int) -> list[tuple[int, Place]]:
        """Returns the width and the place of each chunk of the axis ``feature``."""
        if feature not in self._chunks:
            self._chunks[feature] = list(self._new_chunks(feature))
        return self._chunks[feature]

    def load(self, matrix: Matrix, place: Place, lanes: int) -> Iterator[str]:
        """Yields the chunks of a matrix in float32, for a block at ``place`` that lies along the first dimension."""
        tensor = self.inputs.tensors[matrix.element.args[0]]
        return (self._read(tensor, matrix, place | at, [lanes, width]) for width, at in self.chunks(matrix.feature))

    def operand(self, matrix: Matrix, precision: Precision, place: Place, lanes: int) -> list[Pieces]:
        """Works like ``load``, but returns each chunk in the form that the matrix units take."""
        if (matrix, precision) not in self._matrices:
            count, kind = precision.pieces_of(matrix.dtype), triton_type(precision.dtype)
            stored = self.inputs.pieces.get(matrix.element.args[0], ())[:count]
            if len(stored) == count > 1:
                chunks = [
                    [
                        self.k.let("piece", f"{self._read(piece, matrix, place | at, [lanes, width])}.to({kind})")
                        for piece in stored
                    ]
                    for width, at in self.chunks(matrix.feature)
                ]
            else:
                chunks = [self.cut(each, precision.dtype, count) for each in self.load(matrix, place, lanes)]
            self._matrices[matrix, precision] = chunks
        return self._matrices[matrix, precision]

    def cut(self, tile: str, dtype: torch.dtype, count: int) -> Pieces:
        """Each piece but the last takes the leading bits of what is left. Rounding would take a slow conversion."""
        k, pieces = self.k, []
        spare_bits = round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))
        for _ in range(count - 1):
            bits = f"{tile}.to(tl.int32, bitcast=True) & {-1 << spare_bits}"
            pieces.append(k.let("leading", f"({bits}).to(tl.float32, bitcast=True)"))
            tile = k.let("remainder", f"{tile} - {pieces[-1]}")
        return [k.let("piece", f"{each}.to({triton_type(dtype)})") for each in (*pieces, tile)]

    def dot_products(self, product: Product, of_rows: list[Pieces], of_keys: list[Pieces], keys_first: bool) -> str:
        """Returns the dot product of each row's vector with each key's, as a tile that may have the keys first.

        Either way the pieces are added in one order. So all kernels get the same bits, and the rounding of a large
        score cancels against the maximum that the forward kernel stored.
        """
        pairs = _pairs_of_pieces(list(zip(of_rows, of_keys, strict=True)), product.precision)
        ordered = [pair[::-1] if keys_first else pair for pair in pairs]
        return self._sum_of_products([(first, f"tl.trans({second})") for first, second in ordered], None)

    def accumulate(self, total: str, start: str, weights: Pieces, matrix: Pieces, precision: Precision) -> None:
        """Sets the variable ``total`` to ``start`` plus the product of ``weights`` and ``matrix``.

        Matrix units round each sum toward zero. Along a whole row that would cost more than float32's own error, so at
        full precision each block starts from zero, and an ordinary addition joins the blocks.
        """
        pairs = _pairs_of_pieces([(weights, matrix)], precision)
        if precision.pieces > 2:
            self.k.line(f"{total} = {start} + {self._sum_of_products(pairs, None)}")
        else:
            self.k.line(f"{total} = {self._sum_of_products(pairs, start)}")

    def _sum_of_products(self, pairs: Sequence[tuple[str, str]], total: str | None) -> str:
        for first, second in pairs:
            total = self.k.let("product", f"tl.dot({first}, {second}, {total})")
        assert total is not None
        return total

    def _new_chunks(self, feature: int) -> Iterator[tuple[int, Place]]:
        start, size = 0, int(self.inputs.sizes[feature])
        for width in feature_chunks(size):
            column = self.k.index("feature", f"{start} + {self.k.arange(width, 1, 2)}")
            exists = self.k.let("exists", f"{column} < {size}") if start + width > size else None
            yield width, Place({feature: column}, {column: exists})
            start += width

    def _read(self, tensor: ir.Pointwise, matrix: Matrix, place: Place, shape: Sequence[int]) -> str:
        index = list(map(self._evaluation(place).position, matrix.element.args[1:]))
        return self.k.let(
            "matrix", self.k.broadcast(self.k.read(tensor, index, place.masks, Padding(place.inside, 0.0)), shape)
        )

    def _evaluation(self, place: Place) -> Evaluation:
        k, inputs = self.k, self.inputs
        padded = {id(inputs.tensors[number]): dim for number, dim in inputs.padded.items()}

        def read(tensor: ir.Pointwise, index: list[sympy.Expr]) -> Any:
            spared = {symbol for axis in padded.get(id(tensor), ()) for symbol in place.point[axis].free_symbols}
            return k.operand(tensor, index, {name: mask for name, mask in place.masks.items() if name not in spared})

        def call(text: str) -> Any:
            return lambda value: k.register(k.let("called", text.format(value)))

        overrides = {"exp2": call("tl.exp2({})")}
        if TritonTarget(inputs.device).has_ptx:
            # This one instruction is exact to 11 bits, and so loses no more than eager's rounding to half precision.
            overrides["half_tanh"] = call(
                'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{}], tl.float32, True, 1)'
            )
        operands = inputs.device, inputs.tensors, inputs.sizes
        return Evaluation(*operands, place.point, self._values, read, overrides, inputs.checked_indices)


def _pairs_of_pieces(operands: Sequence[tuple[Pieces, Pieces]], precision: Precision) -> list[tuple[str, str]]:
    """Returns the pieces to multiply, from the smallest product to the largest, without those too small to count."""
    return [
        (piece, right[rank - number])
        for rank in reversed(range(precision.pieces))
        for left, right in operands
        for number, piece in enumerate(left)
        if 0 <= rank - number < len(right)
    ]
