"""Questions about FX graphs and IR nodes, which both the lowerings and the patches of torch ask."""

from typing import Any

import torch
from torch import fx
from torch._inductor import ir


def packet_of(node: fx.Node) -> Any:
    """Returns the op that ``node`` calls, such as ``aten.add`` for any of its overloads, or None for other nodes."""
    return getattr(node.target, "overloadpacket", None)


def storage_of(x: ir.IRNode) -> ir.IRNode:
    """Returns the buffer or the expression that ``x`` is, or is a view of."""
    while isinstance(x, (ir.MutableBox, ir.BaseView)):
        x = x.data
    return x


def graph_modules(root: torch.nn.Module) -> list[fx.GraphModule]:
    """Returns the graph of ``root`` and all its subgraphs, such as the branches of a ``cond``."""
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]
