"""Keeps Inductor from planning for a CPU, when a graph's tensors are on the CPU and its kernels run on a GPU."""

from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor import config, ir

from inductor_ext._core.compat.patches import PatchSet

FREEZING: PatchSet[bool] = PatchSet("freezing for a GPU")
# Its state takes a reduction's device, type, rows and length, and returns into how many parts to cut each row.
SPLITS: PatchSet[Callable[..., int]] = PatchSet("split reductions for a GPU")


@FREEZING.wraps("torch._inductor.freezing.freezing_passes", until="one compile can turn off oneDNN's weight packing")
def freezing_without_packing(stock: Callable[..., Any], *args: Any) -> None:
    """Skips the passes that turn products and convolutions of CPU tensors into oneDNN's ops, which have no shader.

    Constants are still folded. The passes would also fold batch norms into weights, which our shaders fuse anyway.
    """


@SPLITS.wraps("torch._inductor.ir.Reduction.num_splits", until="a backend's choices can split a CPU's reductions")
def splits_for_a_gpu(stock: Callable[..., Any], device: Any, result: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    """Cuts few long rows into parts, as stock does on a GPU. On a CPU it never does, so one work-group gets a row."""
    _, size, over, kind = args[:4]
    if kind.startswith(("arg", "scan")) or not config.split_reductions:
        return stock(device, result, dtype, *args, **kwargs)
    parts = SPLITS.state(device, dtype, sympy.prod(size), sympy.prod(over))
    return (ir.ReductionHint.DEFAULT, parts) if parts > 1 else stock(device, result, dtype, *args, **kwargs)
