"""Draws the source of a program from a seed."""

import math
import random
import re

from tests.fuzz import families, neighbours
from tests.fuzz.builder import Builder
from tests.fuzz.program import FLOATS, Program, without_onednn

_CHANNELS = (1, 2, 3, 4, 8, 8, 16, 23, 24, 64)
_ATTEMPTS = 20  # We try this many times to draw a step that suits its operand.


@without_onednn
def draw(seed, most_elements, family_names=tuple(families.STEPS)):
    chooser = random.Random(seed)
    b = Builder(chooser, chooser.choice([1, 1, 1, 1, 2, 3]), most_elements)
    first = latest = b.input(_first_shapes(b), b.pick("f32", *FLOATS))
    for _ in range(b.pick(1, 2, 2, 3)):
        for _ in range(b.pick(0, 1, 1, 2, 3)):
            latest = _extend(b, neighbours.STEPS, first, latest)
        latest = _extend(b, families.STEPS[b.pick(*family_names)], first, latest)
    for _ in range(b.pick(0, 1, 1, 2)):
        latest = _extend(b, neighbours.STEPS, first, latest)
    text = "\n".join(b.statements)
    outputs = [each.name for each in b.values if len(re.findall(rf"\b{each}\b", text)) == 1 or b.chance(0.1)]
    outputs = list(dict.fromkeys([*outputs, latest.name if b.values else "x0 + 1"]))
    used = [number for number in range(len(b.inputs)) if not number or re.search(rf"\bx{number}\b", text)]
    grad, dynamic = b.chance(0.4), b.pick(True, True, None) if b.calls > 1 else b.chance(0.1)
    if not grad and b.chance(0.15):
        b.statements.append(b.pick("x0.mul_(2)", "x0[..., :1] = 3"))
    lines = [
        f"def program({', '.join(f'x{number}' for number in used)}):",
        *(f"    {statement}" for statement in b.statements),
        f"    return [{', '.join(outputs)}]\n",
        "CALLS = [",
        *(f"    {list(call)}," for call in zip(*(b.inputs[number] for number in used))),
        "]",
        f"DYNAMIC = {dynamic}\n",
    ]
    source = "\n".join(lines)
    return f"{source}GRAD = {grad and _has_gradient(source)}\n"


def _has_gradient(source):
    """Whether eager can run the backward. It cannot for some ops on empty tensors, or some casts in a softmax."""
    program = Program(f"{source}GRAD = True")
    try:
        for call in program.calls:
            program.results(program.function, program.arguments(call))
    except RuntimeError:
        return False
    return True


def _first_shapes(b):
    """The channels are the same in every call. The other axes range from empty to as long as the limit allows."""
    axes, channels = (
        b.pick(0, 1, 1, 1, 2, 2, 2, 3),
        b.pick(*(each for each in _CHANNELS if each**2.6 < b.most_elements)),
    )
    shapes = []
    for _ in range(b.calls):
        batch = b.pick(1, 2, 2, 3, 4, 5)
        room = max(b.most_elements ** b.pick(0.6, 0.75, 0.9, 1) / (batch * channels), 1)
        plane = []
        for remaining in range(axes, 0, -1):
            extent = min(room ** (b.random.uniform(0.7, 1.3) / remaining), room)
            plane.append(1 if b.chance(0.08) else int(extent // 8 * 8 if b.chance(0.3) else extent) or 1)
            room /= plane[-1]
        shape = [batch, channels, *plane]
        if b.chance(0.03):
            shape[b.pick(0, -1)] = 0
        shapes.append(shape)
    assert all(math.prod(shape) <= b.most_elements for shape in shapes)
    return shapes


def _extend(b, steps, first, latest):
    """Adds one of ``steps``, mostly on the latest value, and gives the value that is then the latest."""
    for _ in range(_ATTEMPTS):
        earlier = [each for each in b.values if each.examples[0].is_floating_point()]
        operand = latest if b.chance(0.85) else b.pick(first, *earlier)
        if result := b.attempt(b.pick(*steps), operand):
            return result
    return latest
