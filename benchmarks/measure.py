"""Checks and times one workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from inductor_ext.benchmarks import timing
from inductor_ext.benchmarks.workloads import Workload

CONTENDERS = ("eager", "stock", "ours")


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    shape: tuple[int, ...]
    bytes: int
    microseconds: dict[str, float]  # of the copy and of each contender
    wrong: list[str]  # the contenders whose results are off
    scratch_bytes: int | None  # what one call of ours allocates beyond its outputs; known on CUDA only

    def over_copy(self, contender: str) -> float:
        return self.microseconds[contender] / self.microseconds["copy"]

    @property
    def over_best_rival(self) -> float:
        return self.microseconds["ours"] / min(self.microseconds["eager"], self.microseconds["stock"])


def measure(workload: Workload, device: torch.device, dynamic: bool, target: str) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    fn, make = workload.build(device)
    args = make()
    moved = timing.bytes_of(args, fn(*args))
    if dynamic or workload.dynamic:  # not dynamic=True: stock cannot compile a symbolic output size
        for arg in args:
            torch._dynamo.maybe_mark_dynamic(arg, list(range(arg.dim())))
    contenders = {
        "eager": fn,
        "stock": torch.compile(fn, fullgraph=True),
        "ours": torch.compile(fn, backend="inductor_ext", fullgraph=True, options={"ext.target": target}),
    }
    wrong = _wrong_contenders(fn, contenders, args)
    scratch = _scratch_bytes(contenders["ours"], args) if device.type == "cuda" else None
    inputs = timing.input_sets(make, moved, device)
    copy_before = timing.copy_microseconds(moved, device)
    times = dict(zip(contenders, timing.microseconds_of_each(list(contenders.values()), inputs, device)))
    # A slow reading of the floor would flatter every ratio.
    times = {"copy": min(copy_before, timing.copy_microseconds(moved, device)), **times}
    return Result(workload.name, workload.group, workload.shape, moved, times, wrong, scratch)


def _scratch_bytes(fn: Callable[..., Any], args: tuple[Tensor, ...]) -> int:
    torch.cuda.reset_peak_memory_stats()
    outputs = fn(*args)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del outputs
    return scratch


def _wrong_contenders(
    fn: Callable[..., Any], contenders: dict[str, Callable[..., Any]], args: tuple[Tensor, ...]
) -> list[str]:
    """The reference is eager in float64, since some of eager's own half-precision sums are wrong."""
    exact = tree_leaves(fn(*(arg.double() if arg.is_floating_point() else arg for arg in args)))
    return [
        name for name, contender in contenders.items() if not all(map(agrees, tree_leaves(contender(*args)), exact))
    ]


def agrees(got: Tensor, exact: Tensor) -> bool:
    """Indices must be equal. Each value may be off by rounding, of itself or of a typical value."""
    if got.shape != exact.shape or not got.is_floating_point():
        return torch.equal(got, exact)
    step = max(torch.finfo(got.dtype).eps, 1e-5)
    floor = max(step * exact.abs().mean().item(), torch.finfo(got.dtype).smallest_normal * step)
    return torch.allclose(got.double(), exact, rtol=step, atol=floor)
