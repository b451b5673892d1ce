"""Gives each axis of a resize the windows that eager's kernel for this device uses.

Eager's kernels differ in two ways. Some ignore a given factor on an axis whose size it keeps or doubles. And a CPU has
two kernels for nearest resizes, which round differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Max

from inductor_ext.codegen.common.windows.interpolation import Antialiased, Cubic, Linear, Nearest
from inductor_ext.codegen.common.windows.resampling import Resampling
from inductor_ext.lowerings.common.memory_formats import has_channels_last
from inductor_ext.lowerings.resize.modes import Method

_SHORT_AXIS = 1 << 16  # A guard that symbolic sizes stay below this lets a kernel know how long its windows are.
# On a CPU, a 2-d nearest resize goes pixel by pixel if the sides of its result add up to no more than this, or if it
# has channels last and more than so many of them.
_SMALL_RESULT, _FEW_CHANNELS = 128, 3


def _holds(condition: Any) -> bool:
    return V.graph.sizevars.evaluate_expr(condition, fallback_value=False)


@dataclass(frozen=True)
class Sources:
    """Asking it for ``windows`` may add guards on symbolic sizes."""

    example: Tensor  # This is the traced operand, which is the incoming gradient if ``is_gradient`` is set.
    plane: Sequence[sympy.Expr]
    resized: Sequence[sympy.Expr]
    method: Method
    is_gradient: bool

    def windows(self) -> dict[int, Resampling]:
        """Returns the forward's windows along each dimension that is not simply copied."""
        found = {axis + 2: self._window(axis) for axis in range(self.method.rank)}
        return {
            dim: each
            for dim, each in found.items()
            if not (each.known_scale == 1 and _holds(sympy.Eq(each.size, each.bins)))
        }

    def _window(self, axis: int) -> Resampling:
        size, bins, mode = self.plane[axis], self.resized[axis], self.method.mode
        longest = Max(size, bins)
        bound = int(longest) if longest.is_number else _SHORT_AXIS if self._is_short else None
        scale, wide = self._scale(axis), torch.promote_types(self.example.dtype, torch.float32)
        if self.method.is_nearest:
            shift = 0.5 if mode == "nearest-exact" else 0.0
            plain = Nearest(size, bins, *scale, torch.float32, shift, bound)
            if plain.period or (wide, shift) == (torch.float32, 0) or self._goes_by_pixel:
                return plain
            return Nearest(size, bins, *scale, wide, shift, bound, takes_detour=bool(shift))
        if self.method.is_antialiased:
            return Antialiased(size, bins, *scale, wide, 0.5, bound, is_cubic=mode.endswith("cubic"))
        kind = Cubic if mode == "cubic" else Linear
        return kind(size, bins, *scale, wide, 0.0 if self.method.align_corners else 0.5, bound)

    def _scale(self, axis: int) -> tuple[sympy.Expr, sympy.Expr]:
        """Returns how many inputs lie between neighbouring outputs, as a numerator and a denominator."""
        size, bins, factor = self.plane[axis], self.resized[axis], self.method.factors[axis]
        if self.method.align_corners:
            if size == bins:
                return sympy.S.One, sympy.S.One
            return (sympy.S.Zero, sympy.S.One) if bins == 1 else (size - 1, Max(bins - 1, 1))
        if not factor:
            return size, bins
        if self._ignores_factor(axis):
            return sympy.S.One, sympy.Integer(int(factor))
        return sympy.Float(1 / factor), sympy.S.One

    def _multiplies(self, axis: int) -> bool:
        """Whether the size comes out as if the factor had no fraction."""
        return _holds(sympy.Eq(self.resized[axis], int(self.method.factors[axis]) * self.plane[axis]))

    def _ignores_factor(self, axis: int) -> bool:
        """Whether eager copies or doubles this axis, although the factor has a fraction."""
        mode, rank, factor = self.method.mode, self.method.rank, self.method.factors[axis]
        if factor == int(factor) or not 1 < factor < 3:
            return False
        is_cpu = self.example.device.type == "cpu"
        if is_cpu and mode == "nearest":
            return self._multiplies(axis) and self._goes_by_pixel
        if factor > 2 or not self._multiplies(axis):
            return False
        if is_cpu:
            copies_axis = mode == "linear" or (self.method.is_antialiased and not self.is_gradient)
            copies_whole = mode == "cubic" and self.is_gradient
        else:
            copies_axis = self.method.is_nearest and rank == 2
            copies_whole = mode in ("linear", "cubic")
        return copies_axis or (copies_whole and all(_holds(sympy.Eq(*pair)) for pair in zip(self.plane, self.resized)))

    @cached_property
    def _is_short(self) -> bool:
        return _holds(sympy.And(*(sympy.Lt(each, _SHORT_AXIS) for each in (*self.plane, *self.resized))))

    @cached_property
    def _goes_by_pixel(self) -> bool:
        """Whether eager finds the nearest input in float32 with one multiplication, as it always does on a GPU."""
        x, rank = self.example, self.method.rank
        if x.device.type != "cpu" or self.is_gradient:
            return True
        has_many_channels = has_channels_last(x, rank) and bool(x.shape[1] > _FEW_CHANNELS)
        return has_many_channels or (rank == 2 and _holds(sympy.Le(sum(self.resized), _SMALL_RESULT)))
