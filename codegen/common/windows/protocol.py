"""What the windows of adaptive pools, fixed pools and resizes have in common.

Windows compute with Inductor's ``ops``, so that one description serves the portable form and the tile kernels.
"""

import abc
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.virtualized import ops


class Tap(NamedTuple):
    """One input that an output reads."""

    position: Any  # It is an index expression, or an int in a regular window.
    inside: Any = None  # The tap counts, and may be loaded, only where this condition holds. None means everywhere.
    weight: Any = None  # It is a value in a kernel or a float. None stands for a plain sum or maximum.
    number: Any = 0  # This is the tap's place in the window of a pool, which a max pool saves as its offset.


class Period(NamedTuple):
    """Says that the windows repeat after ``outputs`` outputs, moved by ``inputs`` inputs."""

    outputs: int
    inputs: int


@dataclass(frozen=True)
class Window(abc.ABC):
    """The windows along an axis that has ``size`` inputs and ``bins`` outputs. Both sizes may be symbolic.

    ``tap`` describes any one window. If the windows have a ``period``, ``regular_taps`` also describes them in plain
    numbers. A kernel then knows which inputs neighbouring outputs share, and loads each of those once.
    """

    size: sympy.Expr
    bins: sympy.Expr

    # A regular tap beyond an end of the axis reads the element at that end if this is true, and else does not count.
    repeats_edge = False
    # A kernel spends about this many instructions on finding one ``tap``.
    tap_cost = 3

    @property
    def is_static(self) -> bool:
        return bool(self.size.is_number and self.bins.is_number)

    @property
    def largest_product(self) -> sympy.Expr:
        """A bound on the intermediate values from which the position of a tap is computed."""
        return self.size

    @property
    @abc.abstractmethod
    def widest(self) -> sympy.Expr:
        """An upper bound on the number of taps in a window."""

    @abc.abstractmethod
    def tap(self, output: sympy.Expr, step: sympy.Expr) -> Tap:
        """Returns a tap of the window of ``output``. The steps below ``widest`` give each of its taps once."""

    @abc.abstractmethod
    def transposed(self) -> "Window":
        """Returns the windows of the gradient, each of which lists the outputs that read one input."""

    @property
    def period(self) -> Period | None:
        return None

    def regular_taps(self, output: int) -> list[Tap]:
        """Returns the taps that ``output`` would have on an axis with no ends, in the order of their positions."""
        raise NotImplementedError

    def corrected_at_edges(self, output: sympy.Expr, taps: list[Tap]) -> list[Tap]:
        """Corrects the regular ``taps`` of ``output``, in case it lies near an end of the axis."""
        return taps


def all_hold(conditions: Iterable[Any]) -> Any:
    """Joins conditions in a kernel. None stands for a condition that always holds."""
    real = [each for each in conditions if each is not None]
    return functools.reduce(ops.logical_and, real) if real else None


def is_below(left: sympy.Expr | int, right: sympy.Expr | int) -> Any:
    return ops.lt(*(ops.index_expr(sympy.sympify(each), torch.int64) for each in (left, right)))
