"""Keeps Inductor from giving a buffer to a value that one of our kernels may want to compute itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._inductor import config

from inductor_ext._core.compat.patches import PatchSet

INLINING: PatchSet[bool] = PatchSet("inlined producers")
# A node asks for the patch with this key in its ``meta``. The value multiplies the limits below.
STAYS_INLINED = "inductor_ext_stays_inlined"

# These still bound the depth to which Inductor recurses through an expression.
_HIGHER_LIMITS = {"realize_reads_threshold": 16, "realize_acc_reads_threshold": 16, "realize_opcount_threshold": 90}


@INLINING.wraps("torch._inductor.graph.GraphLowering.run_node", until="a node can ask Inductor not to store it")
def node_with_higher_limits(stock: Callable[..., Any], graph: Any, node: fx.Node) -> Any:
    """Lowers a marked node with higher limits on the size of an expression.

    Stock stores a value with over four reads if it has two users, as a batch norm has in ``x * sigmoid(x)``. It can
    fuse that buffer with its own pointwise kernels afterwards, but not with a kernel of ours that reads it.
    """
    # Stock builds each ``slice_scatter`` anew after our passes, which loses its mark. We use its reader's mark instead.
    marked = next(iter(node.users), node) if node.target is torch.ops.aten.slice_scatter.default else node
    if not (factor := marked.meta.get(STAYS_INLINED)):
        return stock(graph, node)
    with config.patch({name: factor * limit for name, limit in _HIGHER_LIMITS.items()}):
        return stock(graph, node)
