"""The strides that the C++ generator gets in our compiles, which decide whether it loads whole vectors."""

import pytest
import sympy
from torch._inductor.codegen import cpp
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._core.compat.cpp_faults import CPP_MENDS

x, y = sympy.symbols("x0 x1", integer=True, nonnegative=True)
rows, columns = sympy.symbols("s0 s1", integer=True, positive=True)
ROLLED = ModularIndexing(5 * x + columns * y + 3, 1, rows * columns)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (x + columns * FloorDiv(y, rows), 1),
        (columns * x + y, columns),
        (ModularIndexing(y, 1, rows), 0),
        (FloorDiv(x, 16 * rows), 0),
        (ModularIndexing(x, 1, 16 * rows) + y, 1),
        (x + ModularIndexing(FloorDiv(x, 32) + y, 1, rows), 1),
        (rows >= 1024, 0),
    ],
    ids=str,
)
def test_constant_strides_are_those_of_stock(index, expected):
    assert cpp.stride_at_vec_range(index, x, 16) == expected
    with CPP_MENDS.applied(True):
        assert cpp.stride_at_vec_range(index, x, 16) == expected


def test_an_index_that_divides_by_a_size_is_not_simplified(monkeypatch):
    index = rows * ModularIndexing(ROLLED, 1, columns) + FloorDiv(ROLLED, columns)
    monkeypatch.setattr(sympy, "simplify", lambda expression: pytest.fail(f"{expression} was simplified"))
    with CPP_MENDS.applied(True):
        stride = cpp.stride_at_vec_range(index, x, 16)
    at = index.subs({rows: 7, columns: 11, y: 2})
    assert [stride.subs({rows: 7, columns: 11, y: 2, x: step}) for step in range(16)] == [
        at.subs(x, step + 1) - at.subs(x, step) for step in range(16)
    ]
