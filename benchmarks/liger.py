"""Prints, as CSV, the times of our cross entropy and of Liger's on a CUDA GPU. It needs ``pip install liger-kernel``.

Liger waits for the GPU in each call, so no CUDA graph can capture it. Each figure is therefore the sum of the kernels'
times, from the profiler. Liger's forward writes the gradient over the logits. Its backward has nothing left to do if
the loss's own gradient is exactly 1, and takes another pass if the loss is scaled, so both cases are timed.
"""

import csv
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss
from torch import Tensor

from inductor_ext._measure import timing
from inductor_ext.benchmarks.attention import with_backward
from inductor_ext.benchmarks.rows import CrossEntropy
from inductor_ext.benchmarks.workloads import LOSS, WORKLOADS, Workload

_CALLS = 9
_GPU = torch.device("cuda")


def liger(loss: CrossEntropy) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns ``loss`` as Liger computes it. Liger takes only a matrix, so the logits of an image are copied."""
    module = LigerCrossEntropyLoss(label_smoothing=loss.smoothing, softcap=loss.cap)
    return lambda logits, labels: module(logits.movedim(1, -1).flatten(0, -2), labels.flatten()).float()


def microseconds(workload: Workload, fn: Callable[..., Any], scale: float) -> float:
    step, make = with_backward(fn) if workload.has_backward else fn, workload.build(_GPU)[1]

    def one_call() -> float:
        args = make()  # The inputs are new for each call, because Liger overwrites them.
        if workload.has_backward:
            args[-1].fill_(scale)
        return sum(timing.gpu_kernel_seconds(timing.profiled_call(lambda: step(*args), [_GPU])))

    one_call()
    return 1e6 * statistics.median(one_call() for _ in range(_CALLS))


def main() -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["µs in kernels", "Ours", "Liger", "Liger with a scaled loss"])
    for workload in WORKLOADS:
        if workload.group == LOSS and isinstance(loss := workload.rowwise, CrossEntropy):
            torch.compiler.reset()
            ours = torch.compile(loss.__call__, backend="inductor_ext", fullgraph=True)
            times = (microseconds(workload, *each) for each in ((ours, 0.5), (liger(loss), 1), (liger(loss), 0.5)))
            writer.writerow([f"`{workload.name}`", *(f"{each:.0f}" for each in times)])


if __name__ == "__main__":
    main()
