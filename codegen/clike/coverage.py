"""Finds out whether a dialect can write a node, and gives the reason if it cannot."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_index_symbol
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, free_symbol_is_type

from inductor_ext.codegen.asserts.nodes import Check
from inductor_ext.codegen.clike import body, scalars
from inductor_ext.codegen.clike.dialect import ACCUMULATORS, TO_INTEGER, Dialect


def obstacles(node: SchedulerNode, dialect: Dialect) -> Iterator[str]:
    if node.is_template():
        yield "it is a template"
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        yield f"{dialect.name} kernels are launched from the Python wrapper only"
    for name in _buffers(node):
        yield from _obstacles_in_buffer(name, node, dialect)
    for block in (node._body.root_block, *node._body.subblocks.values()):
        for call in block.graph.find_nodes(op="call_method"):
            yield from _obstacles_in_op(call, node, dialect)
    if any(not name.startswith(("get_index", "set_indirect", "masked_subblock")) for name in node._body.submodules):
        yield "it has a scan"
    for index in node._body.indexing_exprs.values():
        yield from _obstacles_in_index(index)
    if _has_needless_float64(node):
        yield "it computes in float64, which some GPUs lack, though none of its tensors has that type"


def _buffers(node: SchedulerNode) -> Iterable[str]:
    return node.read_writes.buffer_names(ignore_integer_index=False)


def _obstacles_in_buffer(name: str, node: SchedulerNode, dialect: Dialect) -> Iterator[str]:
    if scalars.is_host_float(name):
        return
    if V.graph.get_dtype(name) not in dialect.types:
        yield f"it uses {V.graph.get_dtype(name)}"
    if getattr(V.graph.try_get_buffer(name), "get_device", node.get_device)() != node.get_device():
        yield "it reads a scalar from another device"


def _obstacles_in_index(index: sympy.Expr) -> Iterator[str]:
    if free_symbol_is_type(index, (SymT.FLOAT, SymT.UNBACKED_FLOAT)):
        yield "it uses a symbolic float"
    for term in sympy.preorder_traversal(index):
        is_root = term.is_Pow and not (term.exp.is_Integer and term.exp > 0)
        if is_root or not isinstance(term, scalars.HostPrinter.TERMS):
            yield f"an index uses {type(term).__name__}"
        if not scalars.is_uniform(term) and any(map(scalars.is_real, (term, *term.args))):
            yield "an index computes in float64 for each element"


class _Float64Survey(DefaultHandler):
    """Takes the place of a kernel's writer, and notes where the kernel would hold float64."""

    def __init__(self) -> None:
        self.in_values = self.in_memory = False

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.in_values |= any(each is torch.float64 for each in (*args, *kwargs.values()))
        if name in ("load", "store", "store_reduction"):
            self.in_memory |= V.graph.get_dtype(args[0]) == torch.float64
        # The op with the most results, Welford's reduction, has three.
        return sympy_index_symbol("tmp0") if name == "indirect_indexing" else (None,) * 3

    def from_host(self, python: str, dtype: torch.dtype) -> None:
        self.in_values |= dtype == torch.float64

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        return body()


def _has_needless_float64(node: SchedulerNode) -> bool:
    """Whether the kernel would compute in float64, even after the host's share, although no tensor has that type."""
    blocks = node._body.root_block, *node._body.subblocks.values()
    mentioned = {each for block in blocks for call in block.graph.nodes for each in _dtypes(call)}
    if torch.float64 not in mentioned | set(map(V.graph.get_dtype, _buffers(node))):
        return False
    survey = _Float64Survey()
    indices = [
        [sympy_index_symbol(f"{prefix}{dim}") for dim in range(len(sizes))]
        for prefix, sizes in zip(("x", "r0_"), node.get_ranges())
    ]
    with V.set_ops_handler(scalars.HostScalars(survey)):
        node._body(*indices)
    return survey.in_values and not survey.in_memory


def _dtypes(call: fx.Node) -> list[torch.dtype]:
    return [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, torch.dtype)]


def _obstacles_in_op(call: fx.Node, node: SchedulerNode, dialect: Dialect) -> Iterator[str]:
    args = [*call.args[1:], *call.kwargs.values()]
    is_known = any(call.target in table for table in (body.OPS, TO_INTEGER, dialect.float_ops, dialect.other_ops))
    if not is_known and not (call.target == "device_assert_async" and isinstance(node.node, Check)):
        yield f"it uses the op {call.target}"
    if call.target == "reduction" and args[2] not in ACCUMULATORS:
        yield f"it uses the reduction {args[2]}"
    if (
        call.target == "store"
        and "atomic_add" in args[3:]
        and V.graph.get_dtype(str(args[0])) not in dialect.atomic_types
    ):
        yield f"it adds atomically to {V.graph.get_dtype(str(args[0]))}"
    for dtype in _dtypes(call):
        if dtype not in dialect.types and dtype != torch.float64:  # The host may compute all that is in float64.
            yield f"it uses {dtype}"
