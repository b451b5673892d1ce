"""Tiles in which each thread holds many elements, and their conversion to and from single registers.

Triton's build time grows with the number of loads and stores in the source, and each of them repeats the fused code
beside it. So one access takes many elements for each thread. Its tile has an axis of *threads*, one of *steps* and a
last one for a vector. Triton leaves all the steps of a thread in that thread, so taking the tile apart is free.
"""

from collections.abc import Sequence

import sympy

from inductor_ext._core.compat import versions
from inductor_ext.codegen.common.arithmetic import ceil_pow2
from inductor_ext.codegen.triton.tile.columns import packed, unpacked
from inductor_ext.codegen.triton.tile.kernel import TileKernel

_VECTOR = 2


class Tiling:
    """Writes the tiles of a kernel in which each of ``threads`` takes ``lanes`` channels.

    A *value* is one register for each lane. It is a tile of one column, with a row for each lane of each thread.
    """

    def __init__(self, k: TileKernel, threads: int, lanes: int) -> None:
        self.k, self._threads, self._lanes = k, threads, lanes
        self.rows = threads * lanes
        self._steps_axis, self._threads_axis = (1, 0) if versions.spreads_first_axis_over_threads() else (0, 1)

    def threads(self) -> str:
        return self.k.arange(self._threads, self._threads_axis, 3)

    def vector(self, width: int) -> str:
        return self.k.arange(width, _VECTOR, 3)

    def steps(self, count: int) -> sympy.Symbol:
        """Returns the numbers below ``count``. The last one is repeated up to a power of two.

        The minimum also hides that the numbers are consecutive, for which Triton would spread them over threads.
        """
        return self.k.step("count", f"tl.minimum({self._all_steps(count)}, {count - 1})")

    def is_not_repeated(self, count: int) -> str | None:
        """Returns the mask that is false for the repeats in ``steps(count)``."""
        return self.k.let("counts", f"{self._all_steps(count)} < {count}") if count < ceil_pow2(count) else None

    def of_lanes(self, tiles: Sequence[str], count: int) -> str:
        """Joins tiles of ``count`` steps, one for each lane, into one tile."""
        shape = self._shape(count, 1)
        return packed([f"tl.reshape({self.k.broadcast(tile, shape)}, {shape[:2]})" for tile in tiles], shape[:2])

    def value(self, tile: str) -> str:
        """Converts a tile without steps to a value."""
        return f"tl.reshape({self.k.broadcast(tile, self._shape(1, self._lanes))}, [{self.rows}, 1])"

    def values(self, tile: str, count: int, chunk: int) -> list[str]:
        """Takes apart a tile of ``count`` steps. Its vector holds the lanes, or else ``chunk`` values for each step."""
        whole, width = self.k.broadcast(tile, self._shape(count, self._lanes * chunk)), ceil_pow2(count) * chunk
        line = self.k.let("line", f"tl.reshape(tl.permute({whole}, {self._by_thread(chunk)}), [{self.rows}, {width}])")
        return unpacked(self.k, line, self.rows, width)[: count * chunk]

    def tile(self, values: list[str], chunk: int) -> str:
        """Does the opposite of ``values``."""
        count, order = len(values) // chunk, self._by_thread(chunk)
        joined = packed(values + values[-chunk:] * (ceil_pow2(count) - count), [self.rows])
        shape = [self._shape(count, self._lanes * chunk)[axis] for axis in order]
        return self.k.let("result", f"tl.permute(tl.reshape({joined}, {shape}), {list(map(order.index, range(3)))})")

    def _all_steps(self, count: int) -> str:
        return self.k.arange(ceil_pow2(count), self._steps_axis, 3)

    def _shape(self, count: int, width: int) -> list[int]:
        sizes = {self._threads_axis: self._threads, self._steps_axis: ceil_pow2(count), _VECTOR: width}
        return [sizes[axis] for axis in range(3)]

    def _by_thread(self, chunk: int) -> list[int]:
        return [self._threads_axis, *([self._steps_axis, _VECTOR] if chunk > 1 else [_VECTOR, self._steps_axis])]
