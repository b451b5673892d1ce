"""Measures one model under one backend on a CUDA GPU.

Each backend needs a process of its own, so that the warm-up of one does not serve the other.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache

from examples.models import INFERRED, TRAINED
from inductor_ext._measure import timing

CALLS = 15
GPUS = [torch.device("cuda")]


def make_step(name: str, backend: str) -> Callable[[], Any]:
    """Returns a function that runs the forward, and in training also computes the gradients of all parameters."""
    torch.manual_seed(0)
    parameters: list[Tensor] = []
    with nn.modules.module.register_module_parameter_registration_hook(lambda *args: parameters.append(args[2])):
        fn, args = (INFERRED | TRAINED)[name]()
    compiled = torch.compile(fn, backend=backend)
    if name not in TRAINED:
        return torch.no_grad()(functools.partial(compiled, *args))
    trained = [each for each in parameters if each.requires_grad]
    with torch.no_grad():
        seed = torch.randn_like(fn(*args))
    return lambda: torch.autograd.grad(compiled(*args), trained, seed, allow_unused=True)


def steady_state(step: Callable[[], Any]) -> dict[str, float]:
    wall = timing.wall_seconds([step], GPUS, CALLS, CALLS)[0]
    torch.cuda.reset_peak_memory_stats()
    device = statistics.mean(sum(timing.gpu_kernel_seconds(timing.profiled_call(step, GPUS))) for _ in range(CALLS))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return {"wall ms": wall * 1e3, "device ms": device * 1e3, "peak MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=INFERRED | TRAINED)
    parser.add_argument("backend", choices=["inductor", "inductor_ext"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; on a CPU, use inductor-ext compare examples/models.py:MODEL")
    with fresh_cache():
        step = make_step(args.model, args.backend)
        figures = {"first call s": timing.timed_call(step, GPUS)[1], **steady_state(step)}
    print(", ".join(f"{name}: {value:.2f}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
