"""Mends faults in stock's Triton generator that our graphs run into."""

from collections.abc import Callable
from typing import Any

from torch._inductor.virtualized import V

from inductor_ext._core.compat import triton_builds
from inductor_ext._core.compat.patches import PatchSet

TRITON_MENDS: PatchSet[bool] = PatchSet("mends of the Triton generator")


@TRITON_MENDS.wraps(
    "torch._inductor.codegen.triton.TritonKernel.reduction",
    until="stock keeps the masks of the rows on the result of a persistent reduction",
)
def reduction_with_row_masks(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the masks of a Triton kernel's rows on the results of its reductions.

    Stock drops them when a reduction fits in one block. A row past the end of the tensor holds the reduction's initial
    value, so an index computed from the result, such as that of a split max pool, fails its bounds check in that row.
    """
    results = stock(kernel, *args, **kwargs)
    for result in results if isinstance(results, tuple) else [results]:
        result.mask_vars.update(f"{tree.prefix}mask" for tree in kernel.range_trees if not tree.is_reduction)
    return results


@TRITON_MENDS.wraps(
    "torch._inductor.codegen.triton.TritonKernelOverrides.masked", until="torch 2.11 is no longer supported"
)
def masked_value_in_a_register(stock: Callable[..., Any], mask: Any, body: Any, other: Any) -> Any:
    """Applies the mask of a pad or a concatenation to a value that the same Triton kernel has computed.

    Torch 2.11 leaves the mask to the load of that value, but a kernel does not load what it still holds in a register.
    """
    result = stock(mask, body, other)
    if any(result is held for held in V.kernel.cse.store_cache.values()):
        return V.ops.where(mask, result, V.ops.constant(other, result.dtype))
    return result


@TRITON_MENDS.wraps(
    "torch._inductor.codegen.triton.TritonScheduling.define_kernel", until="no patch in triton_builds is needed"
)
def marked_kernel(stock: Callable[..., Any], scheduling: Any, source: str, *rest: Any) -> str:
    """Marks each Triton kernel, so that ``triton_builds`` works around the faults of Triton and ptxas in its build."""
    return stock(scheduling, triton_builds.marked(source), *rest)
