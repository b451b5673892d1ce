"""The windows of each mode of ``F.interpolate``: nearest, linear, cubic and antialiased."""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import Max

from inductor_ext.codegen.common.windows.protocol import Tap
from inductor_ext.codegen.common.windows.resampling import Resampling, as_int32, at_most, is_at, most_taps


@dataclass(frozen=True)
class Nearest(Resampling):
    # If it is true, the shift is subtracted and added again, as in one of eager's CPU kernels. That can move a pixel.
    takes_detour: bool = False

    offset = 0.0
    span = 1
    weight_cost = 8

    def _nearest(self, output: Any) -> Any:
        if self.takes_detour:
            source = self.source(output, self.shift) + self.constant(self.shift)
        else:
            source = self.source(output)
        single = ops.to_dtype(source, torch.float32, src_dtype=self.dtype)
        return ops.minimum(ops.to_dtype(single, torch.int32, src_dtype=torch.float32), as_int32(self.size - 1))

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        return Tap(self.as_index(self._nearest(as_int32(output))))

    def regular_taps(self, output: int) -> list[Tap]:
        return [Tap(math.floor(self.exact_source(output)))]

    def weight_of(self, output: Any, position: Any) -> tuple[Any, Any]:
        return ops.eq(self._nearest(output), position), None


@dataclass(frozen=True)
class _Interpolation(Resampling):
    """Reads the ``span`` inputs around the source. Their weights depend on the fraction of the source alone."""

    @property
    def repeats_edge(self) -> bool:  # type: ignore[override]
        """Windows that do not overlap never pass an end of the axis."""
        return self.known_scale is None or self.known_scale < self.span

    @abc.abstractmethod
    def weights(self, fraction: Any, constant: Callable[[float], Any]) -> list[Any]:
        """Computes with floats or with values in a kernel, whichever ``constant`` makes."""

    def _taps(self, output: Any) -> list[tuple[Any, Any]]:
        source = self.source(output)
        whole = ops.floor(source)
        base = ops.to_dtype(whole, torch.int32, src_dtype=self.dtype)
        weights = enumerate(self.weights(source - whole, self.constant), 1 - self.span // 2)
        return [(self.clamped(base + as_int32(distance)), weight) for distance, weight in weights]

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        position, weight = self._taps(as_int32(output))[int(step)]
        return Tap(self.as_index(position), weight=weight)

    def regular_taps(self, output: int) -> list[Tap]:
        base, fraction = divmod(self.exact_source(output), 1)
        weights = enumerate(self.weights(fraction, float), int(base) + 1 - self.span // 2)
        return [Tap(position, weight=weight) for position, weight in weights]

    def weight_of(self, output: Any, position: Any) -> tuple[Any, Any]:
        hits = [(ops.eq(each, position), weight) for each, weight in self._taps(output)]
        terms = [ops.where(hit, weight, self.constant(0)) for hit, weight in hits]
        return functools.reduce(ops.logical_or, [hit for hit, _ in hits]), functools.reduce(ops.add, terms)


@dataclass(frozen=True)
class Linear(_Interpolation):
    span = 2
    weight_cost = 14

    def weights(self, fraction: Any, constant: Callable[[float], Any]) -> list[Any]:
        return [constant(1) - fraction, fraction]

    def source(self, output: Any, offset: float | None = None) -> Any:
        source, zero = super().source(output, offset), self.constant(0)
        return ops.where(ops.lt(source, zero), zero, source) if self.shift else source

    def weight_of(self, output: Any, position: Any) -> tuple[Any, Any]:
        """A triangle around the source gives the same weights as the taps do, with half the instructions."""
        source, last, one = self.source(output), self.as_float(as_int32(self.size - 1)), self.constant(1)
        distance = ops.where(ops.gt(source, last), last, source) - self.as_float(position)
        return ops.logical_and(ops.ge(distance, -one), ops.lt(distance, one)), one - ops.abs(distance)

    def corrected_at_edges(self, output: sympy.Expr, taps: list[Tap]) -> list[Tap]:
        """Where eager raises a negative source to zero, it reads input 1 with a weight of 0, which passes a NaN on."""
        if taps[0].position >= 0:
            return taps
        is_raised = is_at(output, int(output.as_coeff_Add()[0]))
        return [*taps, Tap(1, is_raised, 0.0)]


@dataclass(frozen=True)
class Cubic(_Interpolation):
    span = 4
    tap_cost = 9
    weight_cost = 40

    def weights(self, fraction: Any, constant: Callable[[float], Any]) -> list[Any]:
        near, far = _cubic_pieces(-0.75, constant)
        one = constant(1)
        return [far(fraction + one), near(fraction), near(one - fraction), far(one - fraction + one)]


def _cubic_pieces(a: float, constant: Callable[[float], Any]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Returns Keys' cubic filter with the parameter ``a``, for distances up to 1 and for those from 1 to 2."""
    return (
        lambda x: (constant(a + 2) * x - constant(a + 3)) * x * x + constant(1),
        lambda x: ((constant(a) * x - constant(5 * a)) * x + constant(8 * a)) * x - constant(4 * a),
    )


@dataclass(frozen=True)
class Antialiased(Resampling):
    """A triangle or a cubic that is stretched by the scale when the axis shrinks. The caller normalises the weights."""

    is_cubic: bool = False

    offset = 0.5
    period = None
    tap_cost = 16
    weight_cost = 30

    @property
    def span(self) -> int:
        return 4 if self.is_cubic else 2

    @property
    def widest(self) -> sympy.Expr:
        taps = most_taps(self.span * self._stretched, self.denominator, self)
        return at_most(taps, self.size)

    @property
    def _stretched(self) -> sympy.Expr:
        """The filter is stretched by this over the ``denominator``."""
        return Max(self.numerator, self.denominator)

    def reach(self) -> Any:
        return self.quotient(self._stretched, self.denominator) * self.constant(self.span // 2)

    def readers(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.span * Max(self.denominator, self.divisor_of_inverse), self.divisor_of_inverse

    def _bounds(self, output: Any) -> tuple[Any, Any, Any]:
        """Returns the centre of the filter, its first input and the end of its inputs."""
        centre, half = self.source(output, 0.0), self.constant(0.5)
        first, end = (
            ops.to_dtype(edge + half, torch.int32, src_dtype=self.dtype)
            for edge in (centre - self.reach(), centre + self.reach())
        )
        return centre, ops.maximum(first, as_int32(0)), ops.minimum(end, as_int32(self.size))

    def _filter(self, centre: Any, position: Any) -> Any:
        one, zero = self.constant(1), self.constant(0)
        distance = self.as_float(position) - centre + self.constant(0.5)
        x = ops.abs(distance * self.rough_quotient(self.denominator, self._stretched))
        if not self.is_cubic:
            return ops.where(ops.lt(x, one), one - x, zero)
        near, far = _cubic_pieces(-0.5, self.constant)
        return ops.where(ops.lt(x, one), near(x), ops.where(ops.lt(x, self.constant(2)), far(x), zero))

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        centre, first, end = self._bounds(as_int32(output))
        position = first + as_int32(step)
        return Tap(self.as_index(first) + step, ops.lt(position, end), self._filter(centre, position))

    def weight_of(self, output: Any, position: Any) -> tuple[Any, Any]:
        centre, first, end = self._bounds(output)
        return ops.logical_and(ops.ge(position, first), ops.lt(position, end)), self._filter(centre, position)
