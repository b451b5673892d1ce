"""Measures what each way to check a GPT-2 training step costs on a CUDA GPU. Needs ``pip install transformers``."""

import argparse
import contextlib
import csv
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from inductor_ext._measure import timing

BATCH, LENGTH, STEPS = 8, 1024, 45
GPUS = [torch.device("cuda")]


class Way(NamedTuple):
    backend: str | None  # Without one, the step runs in eager.
    options: dict[str, Any] | None = None
    base: str | None = None  # Its cost is the time that it adds to this way.
    detects_anomalies: bool = False


UNCHECKED = "Ours with `ext.disable=index`"
WAYS = {
    UNCHECKED: Way("inductor_ext", {"ext.disable": "index"}),
    "Ours by default": Way("inductor_ext", {}, UNCHECKED),
    "Ours with `ext.asserts=raise`": Way("inductor_ext", {"ext.asserts": "raise"}, UNCHECKED),
    "Ours with `ext.check=nan`": Way("inductor_ext", {"ext.check": "nan"}, UNCHECKED),
    "Ours with `ext.check=finite`": Way("inductor_ext", {"ext.check": "finite"}, UNCHECKED),
    "Stock": Way("inductor"),
    "Stock with `nan_asserts`": Way("inductor", {"nan_asserts": True}, "Stock"),
    "Eager": Way(None),
    "Eager with `detect_anomaly`": Way(None, base="Eager", detects_anomalies=True),
}


def make_step(way: Way) -> Callable[[], Any]:
    """Returns a function that computes the loss of a batch and the gradients of all parameters."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).bfloat16().train()
        ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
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


def count_syncs(step: Callable[[], Any]) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch._dynamo.config.recompile_limit = len(WAYS)
    steps = {name: make_step(way) for name, way in WAYS.items()}
    for step in steps.values():
        step()
    wall = dict(zip(steps, timing.wall_seconds(list(steps.values()), GPUS, STEPS, STEPS)))
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["GPT-2 training step", "Wall ms", "Added", "Device ms", "Kernels", "Syncs"])
    for name, step in steps.items():
        kernels = [timing.gpu_kernel_seconds(timing.profiled_call(step, GPUS)) for _ in range(3)]
        added = f"{wall[name] / wall[base] - 1:.1%}" if (base := WAYS[name].base) else ""
        device = statistics.median(map(sum, kernels))
        table.writerow(
            [name, f"{wall[name] * 1e3:.2f}", added, f"{device * 1e3:.2f}", len(kernels[0]), count_syncs(step)]
        )


if __name__ == "__main__":
    main()
