"""Builds a program one statement at a time. Each statement runs in eager at once, on the inputs of every call."""

import math
from typing import NamedTuple

import torch

from tests.fuzz.program import FLOATS, Input, namespace


class Unfit(Exception):
    """The drawn statement does not suit its operand, so another is drawn."""


class Value(NamedTuple):
    name: str
    examples: list  # It has one value for each call of the program.

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return self.examples[0].dim()

    @property
    def kind(self):
        return next(name for name, dtype in FLOATS.items() if dtype == self.examples[0].dtype)

    def fixed_size(self, dim):
        """The size of an axis that is the same in every call, as the channels of a layer are."""
        if not -self.rank <= dim < self.rank or len({each.shape[dim] for each in self.examples}) > 1:
            raise Unfit
        return self.examples[0].shape[dim]


class Builder:
    def __init__(self, random, calls, most_elements):
        self.random = random
        self.calls = calls
        self.most_elements = most_elements
        self.inputs = []  # For each parameter, it holds one Input for each call.
        self.statements = []
        self.values = []
        self._scopes = [namespace() for _ in range(calls)]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def dim(self, value):
        if not value.rank:
            raise Unfit
        return self.random.randrange(-value.rank, value.rank)

    def input(self, shapes, kind, scales=None):
        """A new parameter with a random layout. ``shapes`` and ``scales`` have an entry for each call."""
        if max(map(math.prod, shapes)) > self.most_elements:
            raise Unfit
        dims = list(range(len(shapes[0])))
        order = self.pick(dims, dims, dims, dims[:1] + dims[2:] + dims[1:2], self.random.sample(dims, len(dims)))
        layout = {
            "order": () if order == dims else tuple(order),
            "step": self.pick(*[1] * 8, 2, 3),
            "offset": self.pick(*[0] * 6, 1, 3),
            "ties": kind in FLOATS and self.chance(0.15),
        }
        number = len(self.inputs)
        scales = scales or [1] * len(shapes)
        self.inputs.append([Input(tuple(shape), kind, number, scale, **layout) for shape, scale in zip(shapes, scales)])
        for scope, each in zip(self._scopes, self.inputs[-1]):
            scope[f"x{number}"] = each.tensor()
        return self._value(f"x{number}")

    def like(self, value, shape_of, kind=None, scale=1):
        """A new parameter whose shape is a function of the shape of ``value``."""
        shapes = [shape_of(list(each.shape)) for each in value.examples]
        return self.input(shapes, kind or value.kind, [scale] * len(shapes))

    def broadcastable(self, value, kind=None):
        """A new parameter that has the shape of ``value``, except that some of its axes have size one."""
        share = self.pick(0, 0.5, 0.5, 1)
        ones = [self.chance(share) for _ in range(value.rank)]
        return self.like(value, lambda shape: [1 if is_one else size for size, is_one in zip(shape, ones)], kind)

    def indices(self, value, dim, shape_of):
        """A new parameter that holds valid indices into one axis of ``value``."""
        bounds = [each.shape[dim] for each in value.examples]
        if 0 in bounds:
            raise Unfit
        return self.input([shape_of(list(each.shape)) for each in value.examples], "index", bounds)

    def let(self, expression):
        name = f"v{len(self.values)}"
        self.run(f"{name} = {expression}")
        value = self._value(name)
        if any(each.numel() > 2 * self.most_elements or _is_wild(each) for each in value.examples):
            raise Unfit
        self.values.append(value)
        return value

    def run(self, statement):
        try:
            for scope in self._scopes:
                exec(statement, scope)
        except (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError) as rejection:
            raise Unfit from rejection
        self.statements.append(statement)

    def peek(self, name):
        """The values of a variable that the last statement has set. That statement is left out of the program."""
        self.statements.pop()
        return self._value(name).examples

    def attempt(self, step, operand):
        """The result of ``step``. If the step is unfit, the result is None and the program stays as it was."""
        lists = self.inputs, self.statements, self.values
        lengths = list(map(len, lists))
        try:
            result = step(self, operand)
            return self.let(result) if isinstance(result, str) else result
        except Unfit:
            for each, length in zip(lists, lengths):
                del each[length:]
            return None

    def _value(self, name):
        return Value(name, [scope[name] for scope in self._scopes])


def _is_wild(tensor):
    """Whether a value nears the end of float16's range, where eager overflows and fused code need not."""
    return tensor.is_floating_point() and bool((tensor.nan_to_num(0, 0, 0).abs() > torch.tensor(2e3)).any())
