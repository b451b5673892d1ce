"""What the row kernel computes on its walk: a softmax, a log-softmax, the sums of a loss, or a gradient.

The numbers to which a row is reduced are its *state*, such as ``top`` and ``total``. While a row is streamed, each lane
has a state of its own, in ``lane_top`` and ``lane_total``. The lanes are combined once, at the end.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.utils import triton_type

from inductor_ext.codegen.triton.tile.kernel import TileKernel
from inductor_ext.codegen.triton.tile.loads import Padding
from inductor_ext.codegen.triton.tile.operations import quick_exp


class Operand(NamedTuple):
    name: str
    padding: float | None = None  # Lanes beyond the end of a row get this value, which changes no state.


class Values(NamedTuple):
    """One chunk of a row, in registers."""

    names: Sequence[str]  # It holds a variable for each operand.
    inside: str | None
    is_rim: bool  # The tile of the rim is narrower than the others.


class Arithmetic:
    """The hooks that the walk calls. Its sources, one for each operand, all have the type float32 or float64."""

    operands: Sequence[Operand]
    state: Sequence[str] = ()
    summary: Sequence[str] = ()  # These variables are stored, with one value for each row.
    has_results = True  # It is false if the kernel stores only the summary.
    is_part_of_loss = False  # Such a kernel may approximate the user's functions of half-precision logits.

    def __init__(self, name: str, *sources: ir.Pointwise) -> None:
        self.name = name
        self.sources = sources
        self.dtype = sources[0].get_dtype()

    @property
    def reduced(self) -> int:
        """How many of the operands the state depends on. They come first."""
        return sum(operand.padding is not None for operand in self.operands)

    def begin(self, k: TileKernel, rows: int) -> None:
        """Defines the constants that the other methods use."""

    def clear_lanes(self, k: TileKernel, shape: Sequence[int]) -> None:
        for name in self.state:
            k.line(f"lane_{name} = tl.zeros({list(shape)}, {triton_type(self.dtype)})")

    def add_to_lanes(self, k: TileKernel, chunks: Sequence[Values]) -> None:
        """Brings the state of each lane up to date with some streamed chunks."""

    def reduce(self, k: TileKernel, held: Sequence[Values], has_lanes: bool) -> None:
        """Sets the state of each row, from the held chunks and from the states of the lanes."""

    def finish(self, k: TileKernel) -> None:
        """Computes from the state of a whole row what its results and its summary need."""

    def result(self, chunk: Values) -> str:
        raise NotImplementedError


class Elementwise(Arithmetic):
    """Reduces nothing, and stores its operand. It serves a gradient whose sums along the rows are known beforehand."""

    operands = (Operand("value"),)
    is_part_of_loss = True

    def result(self, chunk: Values) -> str:
        return chunk.names[0]


def _sum(terms: Sequence[str]) -> str:
    return " + ".join(terms)


def _maximum(values: Sequence[str]) -> str:
    return functools.reduce("tl.maximum({}, {})".format, values)


def _across_lanes(kind: str, term: Callable[[Values], str], held: Sequence[Values], of_lanes: str | None) -> str:
    """Returns the ``sum`` or the ``max`` of each row, over the ``term`` of each held chunk and over ``of_lanes``."""
    joined = _sum if kind == "sum" else _maximum
    wide = [term(chunk) for chunk in held if not chunk.is_rim] + ([of_lanes] if of_lanes else [])
    narrow = [term(chunk) for chunk in held if chunk.is_rim]
    return joined([f"tl.{kind}({joined(tiles)}, 1, keep_dims=True)" for tiles in (wide, narrow) if tiles])


def _rounded_product(left: str, right: str) -> str:
    """Returns a product that is rounded by itself. A plain one could merge, unrounded, with a sum that follows it.

    With a sum that comes from another thread, the threads of a row would get different totals, and equal scores would
    get different probabilities. With a consumer's subtraction, ``p - p`` would not be zero.
    """
    return f"tl.fma({left}, {right}, 0.0)"


class _Exponentials(Arithmetic):
    """Finds the maximum of each row, and the sum of the exponentials of the scores less that maximum.

    The maximum never goes below the lowest finite value. So a dead row sums to exactly zero, and no other row does.
    """

    operands: Sequence[Operand] = (Operand("score", float("-inf")),)
    state: Sequence[str] = ("top", "total")

    def begin(self, k: TileKernel, rows: int) -> None:
        k.line(f"lowest = tl.full([{rows}, 1], {torch.finfo(self.dtype).min!r}, {triton_type(self.dtype)})")

    def clear_lanes(self, k: TileKernel, shape: Sequence[int]) -> None:
        super().clear_lanes(k, shape)
        k.line("lane_top += lowest")

    def add_to_lanes(self, k: TileKernel, chunks: Sequence[Values]) -> None:
        k.line(f"raised = {_maximum(['lane_top', *(chunk.names[0] for chunk in chunks)])}")
        self.add_to_sums(k, chunks)
        k.line("lane_top = raised")

    def add_to_sums(self, k: TileKernel, chunks: Sequence[Values]) -> None:
        """Adds to the sums of each lane, and refers them to the new maximum ``raised`` in place of ``lane_top``."""
        terms = _sum([self.exp(f"{chunk.names[0]} - raised") for chunk in chunks])
        k.line(f"lane_total = lane_total * {self.exp('lane_top - raised')} + {terms}")

    def reduce(self, k: TileKernel, held: Sequence[Values], has_lanes: bool) -> None:
        top = _across_lanes("max", lambda chunk: chunk.names[0], held, "lane_top" if has_lanes else None)
        k.line(f"top = tl.maximum({top}, lowest)")
        of_lanes = _rounded_product("lane_total", self.exp("lane_top - top")) if has_lanes else None
        k.line(f"total = {_across_lanes('sum', self.exponential, held, of_lanes)}")

    def exponential(self, chunk: Values) -> str:
        """Returns ``exp(score - top)``. Triton computes it once for a held chunk, although two lines spell it out."""
        shifted = f"{chunk.names[0]} - top"
        return f"tl.exp({shifted})" if self.has_results else self.exp(shifted)

    def exp(self, x: str) -> str:
        """Returns an exponential that is only summed. A subnormal one adds nothing to a total, which is at least 1."""
        return quick_exp(x) if self.dtype == torch.float32 else f"tl.exp({x})"


class Softmax(_Exponentials):
    summary: Sequence[str] = ("top", "total")

    def finish(self, k: TileKernel) -> None:
        k.line("scale = 1.0 / total")

    def result(self, chunk: Values) -> str:
        return _rounded_product(self.exponential(chunk), "scale")


class SafeSoftmax(Softmax):
    """Gives zeros for a dead row."""

    summary = ()

    def __init__(self, name: str, scores: ir.Pointwise, lowest_is_overflow: bool) -> None:
        """If ``lowest_is_overflow``, the lowest finite score stands for one that a cast took to -inf."""
        super().__init__(name, scores)
        self._lowest_is_overflow = lowest_is_overflow

    def finish(self, k: TileKernel) -> None:
        inverse = 'tl.where(top == lowest, float("nan"), 1.0 / total)' if self._lowest_is_overflow else "1.0 / total"
        k.line(f"scale = tl.where(total == 0.0, 0.0, {inverse})")


class LogSoftmax(_Exponentials):
    summary: Sequence[str] = ("top", "log_total")

    def finish(self, k: TileKernel) -> None:
        k.line("log_total = tl.log(total)")

    def result(self, chunk: Values) -> str:
        return f"({chunk.names[0]} - top) - log_total"


class Normalisers(LogSoftmax):
    """Stores only the two numbers that turn the scores of a row into log-probabilities."""

    has_results = False
    is_part_of_loss = True


class WeightedLogProbabilities(Normalisers):
    """Also stores the sum of each row's log-probabilities times their weights.

    ``mass`` is the sum of the weights, and ``moment`` that of each weight times ``score - top``. Sums of the bare
    scores would cancel against the maximum, and lose their digits if the scores are far from zero.
    """

    operands = (*Normalisers.operands, Operand("weight", 0.0))
    state = (*Normalisers.state, "mass", "moment")
    summary = (*Normalisers.summary, "weighted")

    def add_to_sums(self, k: TileKernel, chunks: Sequence[Values]) -> None:
        super().add_to_sums(k, chunks)
        k.line(f"lane_moment = {_sum([_moment_of_lanes('raised'), *(_moment(chunk, 'raised') for chunk in chunks)])}")
        k.line(f"lane_mass += {_sum([chunk.names[1] for chunk in chunks])}")

    def reduce(self, k: TileKernel, held: Sequence[Values], has_lanes: bool) -> None:
        super().reduce(k, held, has_lanes)
        k.line(f"mass = {_across_lanes('sum', lambda chunk: chunk.names[1], held, 'lane_mass' if has_lanes else None)}")
        k.line(f"moment = {_across_lanes('sum', _moment, held, _moment_of_lanes('top') if has_lanes else None)}")

    def finish(self, k: TileKernel) -> None:
        super().finish(k)
        k.line("weighted = moment - mass * log_total")


def _moment(chunk: Values, top: str = "top") -> str:
    """Returns ``weight * (score - top)``, which is zero in the lanes beyond the end of the row."""
    score, weight = chunk.names
    return f"{weight} * {Padding(chunk.inside, 0.0).applied(f'({score} - {top})')}"


def _moment_of_lanes(top: str) -> str:
    """Returns the moment of each lane, measured from the maximum ``top`` in place of the lane's own.

    The bound keeps the difference finite in a lane that has seen no score, and whose mass is zero.
    """
    return f"lane_moment + lane_mass * tl.maximum(lane_top - {top}, lowest)"


class _Gradient(Arithmetic):
    """Sums one term for each element of a row."""

    state = ("total",)

    def term(self, chunk: Values) -> str:
        return " * ".join(chunk.names[: self.reduced])

    def add_to_lanes(self, k: TileKernel, chunks: Sequence[Values]) -> None:
        k.line(f"lane_total += {_sum(list(map(self.term, chunks)))}")

    def reduce(self, k: TileKernel, held: Sequence[Values], has_lanes: bool) -> None:
        k.line(f"total = {_across_lanes('sum', self.term, held, 'lane_total' if has_lanes else None)}")


class SoftmaxGradient(_Gradient):
    operands = (Operand("gradient", 0.0), Operand("probability", 0.0))

    def result(self, chunk: Values) -> str:
        gradient, probability = chunk.names
        return f"{probability} * ({gradient} - total)"


class LogSoftmaxGradient(_Gradient):
    operands = (Operand("gradient", 0.0), Operand("log_probability"))

    def result(self, chunk: Values) -> str:
        gradient, log_probability = chunk.names
        return f"{gradient} - tl.exp({log_probability}) * total"
