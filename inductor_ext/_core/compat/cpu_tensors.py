"""Keeps Inductor from planning for a CPU, when a graph's tensors are on the CPU and its kernels run on a GPU."""

import inspect
from collections.abc import Callable
from typing import Any

from torch._inductor import config, ir
from torch._inductor.utils import sympy_product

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
def splits_for_a_gpu(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Cuts few long rows into parts, as stock does on a GPU. On a CPU it never does, so one work-group gets a row."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    can_split = config.split_reductions and not given["reduction_type"].startswith(("arg", "scan"))
    parts = SPLITS.state(given["device"], given["src_dtype"], sympy_product(given["ranges"]), given["reduction_numel"])
    return (ir.ReductionHint.DEFAULT, parts) if can_split and parts > 1 else stock(*args, **kwargs)
