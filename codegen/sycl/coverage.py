"""Which nodes the SYCL generator can write."""

from collections.abc import Iterator

import sympy
import torch
from torch import fx
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, free_symbol_is_type

from inductor_ext.codegen.asserts.nodes import Check
from inductor_ext.codegen.sycl import body, dialect


def why_not_sycl(node: SchedulerNode) -> str | None:
    return next(_obstacles(node), None)


def _obstacles(node: SchedulerNode) -> Iterator[str]:
    if node.is_template():
        yield "it is a template"
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        yield "SYCL kernels are launched from the Python wrapper only"
    for name in node.read_writes.buffer_names():
        if V.graph.get_dtype(name) not in dialect.TYPES:
            yield f"it uses {V.graph.get_dtype(name)}"
        if getattr(V.graph.try_get_buffer(name), "get_device", node.get_device)() != node.get_device():
            yield "it reads a scalar from another device"
    for block in (node._body.root_block, *node._body.subblocks.values()):
        for call in block.graph.find_nodes(op="call_method"):
            yield from _obstacles_in_op(call, node)
    if any(not name.startswith(("get_index", "set_indirect", "masked_subblock")) for name in node._body.submodules):
        yield "it has a scan"
    for index in node._body.indexing_exprs.values():
        if free_symbol_is_type(index, (SymT.FLOAT, SymT.UNBACKED_FLOAT)):
            yield "it uses a symbolic float"
        for term in sympy.preorder_traversal(index):
            is_root = term.is_Pow and not (term.exp.is_Integer and term.exp > 0)
            if is_root or not isinstance(term, dialect.IndexPrinter.TERMS):
                yield f"an index uses {type(term).__name__}"


def _obstacles_in_op(call: fx.Node, node: SchedulerNode) -> Iterator[str]:
    args = [*call.args[1:], *call.kwargs.values()]
    if call.target not in body.OPS and not (call.target == "device_assert_async" and isinstance(node.node, Check)):
        yield f"it uses the op {call.target}"
    if call.target == "reduction" and args[2] not in dialect.ACCUMULATORS:
        yield f"it uses the reduction {args[2]}"
    if (
        call.target == "store"
        and "atomic_add" in args[3:]
        and V.graph.get_dtype(str(args[0])) not in dialect.ATOMIC_TYPES
    ):
        yield f"it adds atomically to {V.graph.get_dtype(str(args[0]))}"
    for dtype in args:
        if isinstance(dtype, torch.dtype) and dtype not in dialect.TYPES:
            yield f"it uses {dtype}"
