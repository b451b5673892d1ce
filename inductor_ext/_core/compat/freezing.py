"""Keeps Inductor's ``freezing`` from preparing weights for the CPU's libraries, when a graph runs on another device."""

from collections.abc import Callable
from typing import Any

from inductor_ext._core.compat.patches import PatchSet

FREEZING: PatchSet[bool] = PatchSet("freezing for a device")


@FREEZING.wraps("torch._inductor.freezing.freezing_passes", until="one compile can turn off oneDNN's weight packing")
def freezing_without_packing(stock: Callable[..., Any], *args: Any) -> None:
    """Skips the passes that turn products and convolutions of CPU tensors into oneDNN's ops, which have no shader.

    Constants are still folded. The passes would also fold batch norms into weights, which our shaders fuse anyway.
    """
