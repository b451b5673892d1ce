"""Finds the memory that a buffer lies in. Several buffers can share one *home*, which is one buffer on the device."""

import sympy
import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.nodes import Check, KernelEffect


def place_of(name: str) -> tuple[str, sympy.Expr]:
    """Returns the home of a buffer, and the number of elements that lie before the buffer there.

    A buffer that overwrites another has the home of that one, and a part of a ``cat`` has the home of the whole.
    """
    name = V.graph.scheduler.mutation_real_name.get(name, name)
    layout = getattr(V.graph.name_to_buffer.get(name), "layout", None)
    if not isinstance(layout, ir.NonOwningLayout):
        return name, sympy.S.Zero
    home, offset = place_of(layout.view.get_name())
    return home, offset + layout.view.get_layout().offset


def home_of(name: str) -> str:
    return place_of(name)[0]


def homes_mutated(node: BaseSchedulerNode) -> set[str]:
    """Returns the homes of the earlier buffers that a node overwrites."""
    return {home_of(name) for output in node.get_outputs() for name in output.get_mutations()}


def homes_written(node: BaseSchedulerNode) -> set[str]:
    """Returns the homes that a node changes. A check changes the flags that it seems to read."""
    effects = [each.node for each in node.get_nodes() if isinstance(each.node, KernelEffect)]
    names = set(node.get_buffer_names()) - {effect.get_name() for effect in effects}
    flags = [effect.flags for effect in effects if isinstance(effect, Check)]
    return set(map(home_of, [*names, *flags])) | homes_mutated(node)


def homes_used(node: BaseSchedulerNode) -> set[str]:
    """Returns the homes that must be on the host if the node runs there."""
    reads = (dep.name for dep in node.read_writes.reads if not isinstance(dep, WeakDep))
    return homes_written(node) | set(map(home_of, reads))


def homes_bound(node: BaseSchedulerNode) -> set[str]:
    """Returns the homes that a shader loads or stores. It may also wait for a node that only gives it a size."""
    return homes_written(node) | {home_of(dep.name) for dep in node.read_writes.reads if isinstance(dep, MemoryDep)}


def bytes_on_device(home: str) -> sympy.Expr:
    """Returns the size of a home on the device, where bools and narrow integers take four bytes."""
    layout = V.graph.get_buffer(home).get_layout()
    return layout.storage_size() * stored_dtype(layout.dtype).itemsize


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


def homes_of_library_views() -> set[str]:
    """Returns the homes that share memory because a library call returned a view. Their offsets are not known."""
    pairs = (
        (home_of(buffer.get_name()), home_of(other))
        for buffer in V.graph.buffers
        for other in buffer.get_inputs_that_alias_output()
    )
    return {home for pair in pairs if pair[0] != pair[1] for home in pair}
