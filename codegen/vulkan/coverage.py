"""Finds out whether a node fits the Vulkan device, and gives the reason if it does not."""

from collections.abc import Iterator

import sympy
import torch
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from inductor_ext.codegen.clike.gpu_mapping import LONGEST_SHARE
from inductor_ext.codegen.clike.mapping import GROUP_ITEMS
from inductor_ext.codegen.clike.space import extent
from inductor_ext.codegen.vulkan.device import Limits
from inductor_ext.codegen.vulkan.homes import (
    bytes_on_device,
    home_of,
    homes_bound,
    homes_mutated,
    homes_of_library_views,
)
from inductor_ext.codegen.vulkan.memory import span_of

_MOST_ELEMENTS = 1 << 30  # With more rows, or longer ones, the positions of the work-items would overflow int32.


def why_not_this_graph() -> str | None:
    if V.graph.is_backward:
        return "it is part of a backward, and the Vulkan target is for inference"
    if set(V.graph.device_types) - {"cpu"}:
        return "Vulkan runs graphs whose tensors are all on the CPU"
    return None


def obstacles(node: SchedulerNode, limits: Limits) -> Iterator[str]:
    """Yields the limits that ``node`` exceeds. A symbolic size gets a guard, so crossing one compiles again."""
    homes, (rows, length) = sorted(homes_bound(node)), extent([node])
    sizes = list(map(bytes_on_device, homes))
    if free_unbacked_symbols([rows, length, *sizes]):
        yield "one of its sizes depends on the data"
    if not limits.has_float16 and torch.float16 in map(V.graph.get_dtype, homes):
        yield "the device has no float16"
    if len(homes) > limits.tensors:
        yield f"it uses {len(homes)} tensors, and the device binds up to {limits.tensors}"
    if any(V.graph.get_dtype(name) != V.graph.get_dtype(home_of(name)) for name in node.get_buffer_names()):
        yield "it writes to a view of another type"
    if (mutated := homes_mutated(node)) and mutated & homes_of_library_views():
        yield "it overwrites memory of which a library call returned a view"
    if any(map(_is_overstepped, homes)):
        yield "as_strided reaches outside its input, and only the input is copied to the device"
    if not all(_is_at_most(size, limits.tensor_bytes) for size in sizes):
        yield f"one of its tensors takes more than the {limits.tensor_bytes >> 20} MiB that the device can bind"
    longest = GROUP_ITEMS * LONGEST_SHARE if limits.cuts_loops_short else _MOST_ELEMENTS
    if not (_is_at_most(rows, _MOST_ELEMENTS) and _is_at_most(length, longest)):
        yield f"the device computes up to {_MOST_ELEMENTS} results, of up to {longest} terms each"


def _is_at_most(size: sympy.Expr, limit: int) -> bool:
    return V.graph.sizevars.evaluate_expr(sympy.Le(size, limit))


def _is_overstepped(home: str) -> bool:
    """Whether ``home`` is an input of which the graph takes a view that may reach past its ends."""
    graph = V.graph.graph
    views = [
        node.meta["val"] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    ]
    if not views or home not in V.graph.graph_inputs:
        return False
    given = next(node.meta["val"] for node in graph.find_nodes(op="placeholder") if node.target == home)
    start = given.storage_offset()
    return not all(
        statically_known_true(view.storage_offset() >= start)
        and statically_known_true(view.storage_offset() + span_of(view) <= start + span_of(given))
        for view in views
        if view.untyped_storage() is given.untyped_storage()
    )
