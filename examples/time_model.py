"""Measures one model under one backend on a CUDA GPU. A process for each keeps one's warm-up from serving the other."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache
from torch.profiler import ProfilerActivity, profile

from examples.models import INFERRED, TRAINED

CALLS = 15


def make_step(name: str, backend: str) -> Callable[[], Any]:
    """The forward, and in training the gradients of all parameters."""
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


def seconds(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def steady_state(step: Callable[[], Any]) -> dict[str, float]:
    wall = statistics.median(seconds(step) for _ in range(CALLS))
    torch.cuda.reset_peak_memory_stats()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            seconds(step)
    device = sum(event.device_time for event in profiler.events() if event.device_type.name == "CUDA") / CALLS
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return {"wall ms": wall * 1e3, "device ms": device / 1e3, "peak MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=INFERRED | TRAINED)
    parser.add_argument("backend", choices=["inductor", "inductor_ext"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; on a CPU, use inductor-ext compare examples/models.py:MODEL")
    with fresh_cache():
        step = make_step(args.model, args.backend)
        figures = {"first call s": seconds(step), **steady_state(step)}
    print(", ".join(f"{name}: {value:.2f}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
