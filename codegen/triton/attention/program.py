"""The base of the attention kernels, which places a program in the grid and stores its results."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor.utils import sympy_product

from inductor_ext.codegen.common.arithmetic import hint, ravel, unravel
from inductor_ext.codegen.common.attention import Result, Work
from inductor_ext.codegen.common.formula import Dim
from inductor_ext.codegen.triton.attention.plan import AttentionPlan, feature_chunks
from inductor_ext.codegen.triton.attention.tiles import Inputs, Place, Tiles
from inductor_ext.codegen.triton.tile.kernel import TileKernel, TileProgram

_HEADS_SIDE_BY_SIDE = 64


class AttentionProgram(TileProgram):
    """The last axis of ``inputs.sizes`` counts the *parts*, which are programs that share one walk."""

    may_tune_warps = False
    plan: AttentionPlan
    outer: Dim  # The grid has a dimension for each of these axes.
    blocks: Sequence[sympy.Expr]  # Its other dimensions have these sizes, and count blocks of lanes.

    def __init__(self, work: Work, inputs: Inputs, plan: AttentionPlan) -> None:
        self.name, self.work, self.inputs, self.plan = work.kind.value, work, inputs, plan
        self.sources, self.warps, self.stages = inputs.sources, plan.warps, plan.stages
        self.part = len(inputs.sizes) - 1
        matrix = work.results[0].matrix
        self.stores = len(feature_chunks(int(inputs.sizes[matrix.feature]))) if matrix else 1

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def programs(self) -> sympy.Expr:
        return self.inputs.extent(self.outer) * sympy_product(self.blocks)

    def large_indices(self) -> Sequence[sympy.Expr]:
        rows, keys = map(self.inputs.extent, (self.work.rows, self.work.keys))
        return [*super().large_indices(), rows, keys, self.programs()]

    def begin(self, k: TileKernel) -> tuple[Tiles, list[sympy.Expr]]:
        """Returns the tiles of this program, which has no lanes yet, and its position among the ``blocks``."""
        split = self._blocks_position()
        sizes = [self.inputs.sizes[axis] for axis in self.outer]
        sizes[split:split] = self.blocks
        flat = unravel(k.index("number", "program"), sizes, range(len(sizes)))
        position = [each if each.is_number else k.index("at", each) for each in flat]
        blocks = [position.pop(split) for _ in self.blocks]
        tiles = Tiles(k, self.inputs, Place(dict(zip(self.outer, position))))
        for matrix in filter(
            None, [*(each.of_keys for each in self.work.products), *(each.matrix for each in self.work.results)]
        ):
            tiles.chunks(matrix.feature)
        return tiles, blocks

    def _blocks_position(self) -> int:
        """Returns how many of the outer axes change more slowly in the grid than the blocks do.

        Neighbours in the grid run together, so the blocks of one head find its matrices in the cache. But if masks
        make the walks uneven, the long walks of many heads have to start first, or the last of them would run alone.
        """
        most = _HEADS_SIDE_BY_SIDE if self.work.spans else 0
        counts = range(len(self.outer))
        return next((count for count in counts if hint(self.inputs.extent(self.outer[count:])) <= most), len(counts))

    def store(self, k: TileKernel, result: Result, value: str, place: Place) -> None:
        sizes = self.inputs.sizes
        index = [ravel([place.point[axis] for axis in dim], [sizes[axis] for axis in dim]) for dim in result.dims]
        value = k.let("result", value if result.scale == 1 else f"({value}) * {result.scale!r}")
        number = next(number for number, each in enumerate(self.work.results) if each is result)
        if number:
            k.store_other(number - 1, index, value, place.inside)
        else:
            k.store_tile(k.offset(index), [value], place.inside)
