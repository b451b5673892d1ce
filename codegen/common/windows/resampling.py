"""What the modes of ``F.interpolate`` share along one axis, and the windows of its gradient.

Each output has a *source*, which is its position among the inputs as a float. Sources are computed with eager's type
and roundings, because one unit in the last place can select another pixel, or change a weight by 1e-4.
"""

import abc
import ctypes
import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, Max, Min

from inductor_ext.codegen.common.windows.protocol import Period, Tap, Window, all_hold

_EXACT_SOURCES = 1 << 22  # On a shorter axis, the sources of a power-of-two scale are exact in float32.
_ROUNDING = 2.0**-20  # This bounds the relative error of a source, and of the estimate of an output from a source.


@dataclass(frozen=True)
class Resampling(Window):
    """The source of output ``i`` is ``scale * (i + shift) - offset``, with one rounding."""

    numerator: sympy.Expr  # The scale is the quotient of these two. They are integers, unless a factor was given.
    denominator: sympy.Expr
    dtype: torch.dtype  # Sources and weights have this type.
    shift: float  # It is 0.5 if positions count from the centres of pixels, and 0 if they count from their corners.
    longest: int | None  # This bounds both sizes, if a bound is known.

    tap_cost = 7
    weight_cost = 12  # A kernel spends about this many instructions on ``weight_of``.

    @property
    def offset(self) -> float:
        return self.shift

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """How many inputs an output reads, unless it is antialiased."""

    @abc.abstractmethod
    def weight_of(self, output: Any, position: Any) -> tuple[Any, Any]:
        """Returns whether ``output`` reads the input at ``position``, and with which weight. Both are int32 values."""

    @property
    def widest(self) -> sympy.Expr:
        return sympy.Integer(self.span)

    @property
    def known_scale(self) -> float | None:
        ratio = self.numerator / self.denominator
        return float(ratio) if ratio.is_number else None

    @property
    def period(self) -> Period | None:
        """The windows repeat only if the scale is a power of two, because only then are eager's sources exact."""
        scale = self.known_scale
        if not scale or math.frexp(scale)[0] != 0.5 or not self.longest or self.longest >= _EXACT_SOURCES:
            return None
        return Period(round(1 / scale), 1) if scale < 1 else Period(1, round(scale))

    def transposed(self) -> "Readers":
        return Readers(self.bins, self.size, self)

    def constant(self, value: float) -> Any:
        return ops.constant(value, self.dtype)

    def quotient(self, dividend: sympy.Expr, divisor: sympy.Expr) -> Any:
        """Divides in float64, because Triton's float32 division is not correctly rounded."""
        if (ratio := dividend / divisor).is_number:
            exact = float(ratio.p / ratio.q if ratio.is_Rational else ratio)
            return self.constant(exact if self.dtype == torch.float64 else _as_float32(exact))
        wide = ops.truediv(*(ops.index_expr(each, torch.float64) for each in (dividend, divisor)))
        return ops.to_dtype(wide, self.dtype, src_dtype=torch.float64)

    def rough_quotient(self, dividend: sympy.Expr, divisor: sympy.Expr) -> Any:
        """Works like ``quotient``, but is cheaper and may be off by two units in the last place."""
        if (dividend / divisor).is_number:
            return self.quotient(dividend, divisor)
        return ops.truediv(self.as_float(as_int32(dividend)), self.as_float(as_int32(divisor)))

    def as_float(self, position: Any) -> Any:
        return ops.to_dtype(position, self.dtype, src_dtype=torch.int32)

    def source(self, output: Any, offset: float | None = None) -> Any:
        shifted = self.as_float(output) + self.constant(self.shift)
        scale = self.quotient(self.numerator, self.denominator)
        return ops.fma(scale, shifted, self.constant(0.0 - (self.offset if offset is None else offset)))

    def exact_source(self, output: int) -> float:
        assert self.known_scale is not None
        return self.known_scale * (output + self.shift) - self.offset

    def clamped(self, position: Any) -> Any:
        return ops.minimum(ops.maximum(position, as_int32(0)), as_int32(self.size - 1))

    def as_index(self, position: Any) -> sympy.Expr:
        return ops.indirect_indexing(position, self.size, check=False, wrap_neg=False)

    def reach(self) -> Any:
        """Returns how far before an input the source of an output that reads the input can lie."""
        return self.constant(self.span // 2)

    def readers(self) -> tuple[sympy.Expr, sympy.Expr]:
        """Returns the length of the stretch of outputs that read one input, as a dividend and a divisor."""
        return self.span * self.denominator, self.divisor_of_inverse

    @property
    def divisor_of_inverse(self) -> sympy.Expr:
        """The numerator, unless that is zero. It is so only for aligned corners, if an axis has a single element."""
        return self.numerator if self.numerator.is_positive else Max(self.numerator, 1)


@dataclass(frozen=True)
class Readers(Window):
    """For each input of a resize, the outputs that read it.

    A window is a stretch of outputs that is a little too long. The forward's own arithmetic then tells which of them
    read the input, so the gradient is the exact transpose of the forward.
    """

    resize: Resampling

    @property
    def tap_cost(self) -> int:  # type: ignore[override]
        return self.resize.weight_cost

    @property
    def widest(self) -> sympy.Expr:
        return at_most(most_taps(*self.resize.readers(), self.resize), self.size)

    @property
    def period(self) -> Period | None:
        return Period(period.inputs, period.outputs) if (period := self.resize.period) else None

    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        resize, position = self.resize, as_int32(output)
        earliest = resize.as_float(position) - resize.reach()
        inverse = resize.rough_quotient(resize.denominator, resize.divisor_of_inverse)
        estimate = (earliest + resize.constant(resize.offset)) * inverse * resize.constant(1 - _ROUNDING)
        rounded_up = ops.ceil(estimate - resize.constant(resize.shift))
        first = ops.maximum(ops.to_dtype(rounded_up, torch.int32, src_dtype=resize.dtype), as_int32(0))
        reader = first + as_int32(step)
        reads, weight = resize.weight_of(reader, position)
        index = ops.indirect_indexing(first, self.size, check=False, wrap_neg=False) + step
        return Tap(index, all_hold([ops.lt(reader, as_int32(self.size)), reads]), weight)

    def regular_taps(self, output: int) -> list[Tap]:
        assert self.period is not None
        around = self.resize.span * self.period.inputs + 1
        middle = output * self.period.inputs // self.period.outputs
        return [
            Tap(reader, weight=tap.weight, number=output)
            for reader in range(middle - around, middle + around + 1)
            for tap in self.resize.regular_taps(reader)
            if tap.position == output
        ]

    def corrected_at_edges(self, output: sympy.Expr, taps: list[Tap]) -> list[Tap]:
        """The first and the last input also get the weights of the taps that lie beyond them."""
        for edge, side in ((0, -1), (self.bins - 1, 1)):
            if not _may_be_at(output, edge):
                continue
            for number, tap in enumerate(taps):
                read = self.resize.regular_taps(tap.position)
                if extra := sum(each.weight for each in read if (each.position - tap.number) * side > 0):
                    weight = self.resize.constant(tap.weight) if isinstance(tap.weight, float) else tap.weight
                    weight = ops.where(is_at(output, edge), weight + self.resize.constant(extra), weight)
                    taps = [*taps[:number], tap._replace(weight=weight), *taps[number + 1 :]]
        return taps

    def transposed(self) -> Resampling:
        return self.resize


def as_int32(value: sympy.Expr | int) -> Any:
    return ops.index_expr(sympy.sympify(value), torch.int32)


def _as_float32(value: float) -> float:
    return ctypes.c_float(value).value


def is_at(index: sympy.Expr, place: sympy.Expr | int) -> Any:
    return ops.eq(as_int32(index), as_int32(place))


def _may_be_at(index: sympy.Expr, place: sympy.Expr | int) -> bool:
    """Whether ``index``, which is a constant plus a multiple of one variable, can equal ``place``."""
    difference = index - place
    constant, rest = difference.as_coeff_Add()
    return not difference.is_nonzero and (rest == 0 or constant % rest.as_coeff_Mul()[0] == 0)


def most_taps(dividend: sympy.Expr, divisor: sympy.Expr, resize: Resampling) -> sympy.Expr:
    """Bounds the number of integers in a stretch of ``dividend / divisor``, whose ends rounding may have moved."""
    length = dividend / divisor
    if length.is_number and resize.longest:
        return sympy.Integer(math.floor(length + 2 * _ROUNDING * (resize.longest + length)) + 1)
    if length.is_number:
        dividend, divisor = sympy.Integer(math.ceil(length)), sympy.S.One
    # Rounding adds less than one eighth of a tap for each of these blocks of the axis.
    block = round(1 / (64 * _ROUNDING))
    eighths = FloorDiv(8 * dividend, divisor) + FloorDiv(resize.size + resize.bins, block) + 1
    return FloorDiv(eighths, 8) + 1


def at_most(taps: sympy.Expr, size: sympy.Expr) -> sympy.Expr:
    """A known number of taps stays known, even if the axis is symbolic and may be shorter."""
    return taps if taps.is_number and not size.is_number else Min(taps, size)
