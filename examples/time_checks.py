"""Measures what each way to check a GPT-2 training step costs on a CUDA GPU. Needs ``pip install transformers``."""

import argparse
import contextlib
import csv
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from inductor_ext._measure import timing

LENGTH, STEPS = 1024, 45
GPUS = [torch.device("cuda")]


class Way(NamedTuple):
    title: str
    backend: str | None  # Without one, the step runs in eager.
    options: dict[str, Any] | None = None
    base: str | None = None  # Its cost is the time that it adds to the way of this name.
    detects_anomalies: bool = False


WAYS = {
    "unchecked": Way("Ours with `ext.disable=index`", "inductor_ext", {"ext.disable": "index"}),
    "default": Way("Ours by default", "inductor_ext", {}, "unchecked"),
    "raise": Way("Ours with `ext.asserts=raise`", "inductor_ext", {"ext.asserts": "raise"}, "unchecked"),
    "nan": Way("Ours with `ext.check=nan`", "inductor_ext", {"ext.check": "nan"}, "unchecked"),
    "finite": Way("Ours with `ext.check=finite`", "inductor_ext", {"ext.check": "finite"}, "unchecked"),
    "stock": Way("Stock", "inductor"),
    "nan_asserts": Way("Stock with `nan_asserts`", "inductor", {"nan_asserts": True}, "stock"),
    "eager": Way("Eager", None),
    "anomaly": Way("Eager with `detect_anomaly`", None, base="eager", detects_anomalies=True),
}


def make_step(way: Way, batch: int) -> Callable[[], Any]:
    """Returns a function that computes the loss of a batch and the gradients of all parameters."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).bfloat16().train()
        ids = torch.randint(model.config.vocab_size, (batch, LENGTH))
    model.loss_type = "ForCausalLM"  # Otherwise the library logs a warning, which breaks the graph.

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    # Inductor would decide by timing whether to pad each matrix product, and so decide otherwise in each compile.
    options = {"force_shape_pad": True, **(way.options or {})}
    compiled = torch.compile(loss, backend=way.backend, options=options, fullgraph=True) if way.backend else loss

    parameters = list(model.parameters())

    def step() -> Any:
        with torch.autograd.set_detect_anomaly(True) if way.detects_anomalies else contextlib.nullcontext():
            return torch.autograd.grad(compiled(ids), parameters)

    return step


def kernel_seconds(step: Callable[[], Any]) -> list[float]:
    """Returns the time of each kernel, from the median of five steps."""
    return sorted((timing.gpu_kernel_seconds(timing.profiled_call(step, GPUS)) for _ in range(5)), key=sum)[2]


def count_syncs(step: Callable[[], Any]) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help=f"how many sequences of {LENGTH} tokens a step takes")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    args = parser.parse_args()
    wanted = {*args.ways, *(WAYS[name].base for name in args.ways)}
    torch._dynamo.config.recompile_limit = len(WAYS)
    steps = {name: make_step(way, args.batch) for name, way in WAYS.items() if name in wanted}
    for step in steps.values():
        step()
    wall = dict(zip(steps, timing.wall_seconds(list(steps.values()), GPUS, STEPS, STEPS)))
    kernels = {name: kernel_seconds(step) for name, step in steps.items()}
    device = {name: sum(times) for name, times in kernels.items()}
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow([f"Batch of {args.batch}", "Device ms", "Added", "Wall ms", "Added", "Kernels", "Syncs"])
    for name, step in steps.items():
        base, cells = WAYS[name].base, []
        for seconds in (device, wall):
            cells += [f"{seconds[name] * 1e3:.2f}", f"{seconds[name] / seconds[base] - 1:.1%}" if base else ""]
        table.writerow([WAYS[name].title, *cells, len(kernels[name]), count_syncs(step)])


if __name__ == "__main__":
    main()
