"""Compiles and checks one program, in the process that calls it."""

import time
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.fuzz.program import Program
from tests.fuzz.reference import why_wrong


@dataclass(frozen=True)
class Target:
    device: str
    most_elements: int  # No input has more elements.
    options: dict = field(default_factory=dict)
    run_seconds: int = 30  # A program counts as hung once it takes this long on top of the time allowed for compiles.


TARGETS = {
    "cpp": Target("cpu", 400_000),
    "sycl": Target("cpu", 400_000, {"ext.target": "sycl"}),
    # Inductor pads strides on a GPU alone, unless it is told otherwise.
    "interpreter": Target("cpu", 5_000, {"cpu_backend": "triton", "disable_padding_cpu": False}, run_seconds=1200),
    "gpu": Target("cuda", 1_000_000),
    "vulkan": Target("cpu", 400_000, {"ext.target": "vulkan"}),
}


class Outcome(NamedTuple):
    fault: str | None
    compile_seconds: float = 0  # This is the longest compile of any call.
    is_wrong_value: bool = False


def check(source, target, backend, slow_seconds):
    program, longest = Program(source), 0
    options = {name: each for name, each in target.options.items() if backend != "inductor" or "ext." not in name}
    torch.compiler.reset()
    compiled = torch.compile(program.function, backend=backend, dynamic=program.dynamic, options=options)

    def timed(call):
        args, start = program.arguments(call, target.device), time.perf_counter()
        return program.results(compiled, args), time.perf_counter() - start

    for number, call in enumerate(program.calls):
        try:
            results, seconds = timed(call)
        except Exception:  # Whatever the backend raises is a finding.
            return Outcome(f"call {number} raised\n{traceback.format_exc()}", longest)
        if seconds > slow_seconds:
            seconds -= timed(call)[1]  # The interpreter can take longer to run a kernel than to compile it.
        longest = max(longest, seconds)
        if fault := why_wrong(source, call, results):
            return Outcome(f"call {number}, {fault}", longest, is_wrong_value=True)
    return Outcome(None, longest)
