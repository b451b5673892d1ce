"""The arithmetic of bins, against the formula by which eager finds them."""

import itertools
import math
from fractions import Fraction

import pytest
from sympy import Integer, symbols

from inductor_ext.codegen.common.windows import Axis


def bins_of(size, count):
    return [
        range(math.floor(Fraction(i * size, count)), math.ceil(Fraction((i + 1) * size, count))) for i in range(count)
    ]


@pytest.mark.parametrize("size", range(1, 20))
def test_bins_match_their_definition(size):
    for count in range(1, 20):
        axis, expected = Axis(Integer(size), Integer(count)), bins_of(size, count)
        assert [range(axis.start(Integer(i)), axis.end(Integer(i))) for i in range(count)] == expected
        inside = [[step for step in range(size + 1) if step * count < axis.reach(Integer(i))] for i in range(count)]
        assert inside == [list(range(len(each))) for each in expected]
        assert (axis.narrowest, axis.widest) == (min(map(len, expected)), max(map(len, expected)))


def test_the_widest_bin_of_symbolic_sizes():
    size, count = symbols("size count", integer=True, positive=True)
    widest = Axis(size, count).exactly_widest
    for sizes in itertools.product(range(1, 14), repeat=2):
        assert widest.subs(dict(zip((size, count), sizes))) == max(map(len, bins_of(*sizes)))


@pytest.mark.parametrize(("size", "count"), [(7, 3), (3, 7), (12, 4), (4, 12), (9, 6), (5, 5), (1, 4)])
def test_transposed_axis_lists_the_covering_bins(size, count):
    covers = Axis(Integer(size), Integer(count)).transposed()
    for element in map(Integer, range(size)):
        expected = [i for i, each in enumerate(bins_of(size, count)) if element in each]
        assert list(range(covers.start(element), covers.end(element))) == expected
