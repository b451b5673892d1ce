"""The tables of routes, the texts of their choices, and the queries that their conditions make."""

import pytest
import torch
from torch._inductor import ir

from inductor_ext import generated_code
from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext.lowerings.common import layouts
from inductor_ext.lowerings.common.routes import Route, RouteTable
from inductor_ext.lowerings.softmax import routes as softmax_routes
from tests.support.harness import avg_pool, channels_last, safe_softmax


def test_the_texts_of_the_choices_are_the_released_ones():
    assert [each.value for each in Choice] == [
        "Triton tile kernel",
        "C++ loop",
        "Inductor IR",
        "SYCL",
        "Vulkan",
        "ATen",
        "stock",
    ]


def test_the_first_route_that_applies_gives_the_reason():
    large, odd = Route(Choice.ATEN, "{case} is large", lambda n: n > 9), Route(Choice.STOCK, "odd", lambda n: n % 2)
    table = RouteTable({int: [large, odd]})
    assert [table.reason(case) for case in (11, 3, 2)] == ["11 is large", "odd", None]


def test_the_reason_of_a_tile_kernel_shows_its_plan():
    with collecting_decisions() as decisions:
        generated_code(lambda x: (avg_pool(x, (3, 4)), avg_pool(x, (10, 9)).sin()), torch.randn(2, 3, 20, 27))
    assert [(each.choice, "; PoolPlan(" in each.reason) for each in decisions] == [
        (Choice.TILE_KERNEL, True),
        (Choice.INDUCTOR_IR, False),
    ]


def asked_of_the_input(monkeypatch, question, fn, x):
    """Returns the answer to ``question`` about the IR of the input that ``fn`` gives to a softmax."""
    answers, lower = [], softmax_routes.ROUTES.lower
    monkeypatch.setattr(softmax_routes.ROUTES, "lower", lambda case: (answers.append(question(case.x)), lower(case))[1])
    generated_code(lambda x: safe_softmax(fn(x), -1), x)
    return answers[0]


def test_only_freeze_layout_fixes_the_strides_of_a_computed_input(monkeypatch):
    def question(x):
        x.realize()
        seen = []
        for step in (layouts.memory_strides, lambda x: layouts.is_channels_last(x, 2), layouts.freeze_layout):
            step(x)
            seen.append((isinstance(x.get_layout(), ir.FixedLayout), layouts.is_channels_last(x, 2)))
        return seen

    seen = asked_of_the_input(monkeypatch, question, torch.sin, channels_last(torch.randn(2, 3, 4, 5)))
    assert seen == [(False, False), (False, False), (True, True)]


@pytest.mark.parametrize(
    ("view", "dense", "with_gaps"),
    [
        (lambda x: x, True, True),
        (lambda x: x[:, ::2], False, True),
        (lambda x: x[..., :1, :1], True, True),
        (lambda x: x.transpose(1, 3), False, False),
        (lambda x: x[:, :1], False, False),
        (lambda x: x[0, 0], False, False),
    ],
    ids=["dense", "every other channel", "one position", "contiguous rows", "one channel", "no channels"],
)
def test_channels_last(monkeypatch, view, dense, with_gaps):
    def question(x):
        return layouts.is_channels_last(x, 2), layouts.is_channels_last(x, 2, allow_gaps=True)

    assert asked_of_the_input(monkeypatch, question, view, channels_last(torch.randn(2, 6, 4, 5))) == (dense, with_gaps)
