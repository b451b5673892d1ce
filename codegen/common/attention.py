"""Describes the work of one attention kernel as data, which travels through the graph as an argument of our op.

The *score space* has an element for each query and key. Its axes are the ``rows`` and the ``keys``. No tensor of that
size exists: each of its values is a formula of the few values below, and of tensors that the formula loads.
"""

import base64
import enum
import functools
import math
import pickle
import zlib
from typing import NamedTuple

import torch

from inductor_ext.codegen.common.formula import Dim, Dims, Term, apply, compare, given, terms_in

SCORE = given("score")  # This is the dot product of a query and a key.
PROBABILITY = given("probability")  # This is the result of the softmax.
GRADIENT = given("gradient")  # This is the dot product of a row of the output's gradient and a value.
# The following values exist once for each row.
TOP = given("top")  # This is the largest input of the softmax.
TOTAL = given("total")  # This is the sum of ``exp(input - top)``.
# The gradient kernels divide by the total in one of these two forms. The base-2 logarithm saves them an instruction for
# each score, but its rounding would show in float32.
LOG_TOTAL, INVERSE_TOTAL = given("log total"), given("inverse total")
DELTA = given("delta")  # This is the dot product of a row of the output and its gradient.

LOG2_E = math.log2(math.e)
# A mask hides a key if it puts a number below the first of these in place of the score, or adds one below the second.
HIDING_FILL, HIDING_ADDEND = -5e3, -5e8


class Kind(enum.Enum):
    FORWARD = "attention"
    OVER_KEYS = "attention query gradient"
    OVER_QUERIES = "attention key and value gradients"
    SUM = "attention bias gradient"
    POINTWISE = "attention sink gradient"
    SPANS = "attention mask spans"


class Matrix(NamedTuple):
    """An operand of a matrix product, which holds a vector along the axis ``feature`` for each query or each key."""

    element: Term  # This term is a load.
    feature: int
    dtype: torch.dtype


class Precision(NamedTuple):
    """How a product runs on matrix units. An operand that ``dtype`` cannot hold is a sum of ``pieces`` such values."""

    dtype: torch.dtype
    pieces: int

    def pieces_of(self, stored: torch.dtype) -> int:
        return 1 if stored == self.dtype else min(self.pieces, 2) if stored.itemsize == 2 else self.pieces


class Product(NamedTuple):
    """A matrix product whose result lies in the score space."""

    of_rows: Matrix
    of_keys: Matrix
    precision: Precision


class Result(NamedTuple):
    """A tensor that a kernel writes: ``scale`` times ``term`` times ``matrix``, summed over the axes that it lacks."""

    term: Term
    dims: Dims
    dtype: torch.dtype
    order: tuple[int, ...]  # These are its dimensions, from the slowest in memory to the fastest.
    scale: float = 1.0
    matrix: Matrix | None = None
    precision: Precision | None = None


class Softmax(NamedTuple):
    input: Term
    sink: Term | None  # This is one more input for each row, which has no value to weigh.
    is_safe: bool  # Whether a dead row gives zeros, and not NaN.
    # Whether the weights are multiples of the probabilities, so that the kernel can divide by their total afterwards.
    is_linear: bool


class Spans(NamedTuple):
    """Says which blocks a kernel need not walk, and in which blocks the masks change nothing.

    For each row that the kernel holds, the masks hide all that lies outside ``first`` to ``end``. ``unchanged``
    counts the elements that they leave as they are.
    """

    first: Term
    end: Term
    unchanged: Term
    neutral: tuple[tuple[Term, Term], ...]  # Each mask comes with the value that it has where it changes nothing.


class Work(NamedTuple):
    kind: Kind
    rows: Dim  # These are the axes of the batch, the heads and the queries, in that order.
    queries: Dim
    keys: Dim
    results: tuple[Result, ...]
    scores: Product | None = None
    gradients: Product | None = None
    softmax: Softmax | None = None  # Only the forward kernel has one.
    spans: Spans | None = None
    top: Term | None = None  # Gradient kernels that skip blocks load the rows' maxima with this term.
    output: Matrix | None = None  # The kernel that computes ``DELTA`` reads the forward's result from here.

    def encoded(self) -> str:
        return base64.b64encode(zlib.compress(pickle.dumps(self, protocol=5))).decode()

    @property
    def axes(self) -> frozenset[int]:
        of_results = [axis for each in self.results for dim in each.dims for axis in dim]
        return frozenset([*self.rows, *self.keys, *of_results]).union(*(term.axes for term in terms_in(self)))

    @property
    def held_and_walked(self) -> tuple[Dim, Dim]:
        """A program holds one block of the first dimension, and walks along the second."""
        return (self.keys, self.queries) if self.kind is Kind.OVER_QUERIES else (self.queries, self.keys)

    @property
    def products(self) -> list[Product]:
        return [each for each in (self.scores, self.gradients) if each]

    @property
    def weighted(self) -> list[Result]:
        """The results that are matrix products."""
        return [each for each in self.results if each.matrix]

    @property
    def groups(self) -> Dim:
        """The axes, besides those of the queries, whose rows share their keys and values, as grouped heads do."""
        matrices = [each.of_keys for each in self.products]
        if self.kind is Kind.OVER_QUERIES:
            kept = {axis for each in self.results for dim in each.dims for axis in dim}
        else:
            kept = {axis for each in self.results if each.matrix for axis in each.matrix.element.axes}
        kept = kept.union(self.queries, *(each.element.axes for each in matrices))
        return tuple(axis for axis in self.rows if axis not in kept)


@functools.lru_cache(maxsize=256)
def decoded(text: str) -> Work:
    return pickle.loads(zlib.decompress(base64.b64decode(text)))


def outweighs_hidden_keys(top: Term) -> Term:
    """Whether the hidden keys of a row with this maximum have a weight of exactly zero.

    They do not if the row has no other key, for example, and eager then averages their values.
    """
    return apply("logical_and", compare("gt", top, HIDING_FILL / 2), compare("lt", top, -HIDING_ADDEND / 4))
