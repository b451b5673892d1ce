"""Watches a compile: where Dynamo breaks the graph, what Inductor writes, and which nodes end up in which kernel."""

import contextlib
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import fx
from torch._guards import TracingContext

from inductor_ext._core.compat.patches import PatchSet

_UNTIL = "Inductor reports which graph nodes each kernel computes"


@dataclass(frozen=True)
class FusedGroup:
    """Graph nodes that the scheduler fused. One C++ kernel may run several groups in turn."""

    kernel: str
    nodes: list[fx.Node]


@dataclass
class GeneratedGraph:
    groups: list[FusedGroup] = field(default_factory=list)
    library_calls: dict[fx.Node, None] = field(default_factory=dict)  # Its keys are an ordered set.
    refusals: dict[fx.Node, str] = field(default_factory=dict)  # It says why our own generator left a node to stock's.
    transfers: Counter[str] = field(default_factory=Counter)
    module: ModuleType | None = None
    source: str = ""


@dataclass
class _Log:
    graphs: list[GeneratedGraph] = field(default_factory=list)
    # For each fused scheduler node since the last launch, it holds the graph nodes that it computes.
    scheduled: dict[Any, list[fx.Node]] = field(default_factory=dict)


_WATCH: PatchSet[_Log] = PatchSet("watch on code generation")
_BREAKS: PatchSet[list[tuple[str, str]]] = PatchSet("watch on graph breaks")


@contextlib.contextmanager
def watching_codegen() -> Iterator[list[GeneratedGraph]]:
    """Collects the graphs for which this thread generates code."""
    with _WATCH.applied(log := _Log()):
        yield log.graphs


@contextlib.contextmanager
def watching_graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """Collects the stack trace and the reason of each graph break that this thread meets."""
    with _BREAKS.applied(breaks := list[tuple[str, str]]()):
        yield breaks


def note_launch(kernel: str) -> None:
    """Gives ``kernel`` the nodes that were scheduled since the last launch, if this thread is being watched."""
    if _WATCH.is_applied:
        log = _WATCH.state
        if log.graphs:
            log.graphs[-1].groups += [FusedGroup(kernel, nodes) for nodes in log.scheduled.values()]
        log.scheduled.clear()


def note_refusal(nodes: Iterable[fx.Node], reason: str) -> None:
    """Notes why our own generator does not write these nodes, if this thread is being watched."""
    if _WATCH.is_applied and _WATCH.state.graphs:
        _WATCH.state.graphs[-1].refusals |= dict.fromkeys(nodes, reason)


def note_transfers(**counts: int) -> None:
    """Counts tensors that the current graph moves to or from a Vulkan device, if this thread is being watched."""
    if _WATCH.is_applied and _WATCH.state.graphs:
        _WATCH.state.graphs[-1].transfers.update(counts)


@_WATCH.wraps("torch._inductor.graph.GraphLowering.compile_to_module", until=_UNTIL)
def watched_module(stock: Callable[..., Any], lowering: Any) -> Any:
    """Keeps each generated module with its source, which Inductor would only write to its cache."""
    _WATCH.state.graphs.append(graph := GeneratedGraph())
    graph.module = stock(lowering)
    graph.source = Path(lowering.cache_path).read_text(encoding="utf-8")
    return graph.module


@_WATCH.wraps("torch._inductor.scheduler.SchedulerNode.mark_run", until=_UNTIL)
def watched_node(stock: Callable[..., Any], node: Any) -> None:
    """Notes which graph nodes are about to be launched. Inductor has no hook between fusion and the launch."""
    _WATCH.state.scheduled.setdefault(node.scheduler.current_node, []).extend(node.node.get_origins())
    stock(node)


@_WATCH.wraps("torch._inductor.codegen.wrapper.PythonWrapperCodegen.generate_kernel_call", until=_UNTIL)
def watched_launch(stock: Callable[..., Any], wrapper: Any, kernel: str, *args: Any, **kwargs: Any) -> None:
    """Notes the name of each kernel, which is known only when its launch is written."""
    note_launch(kernel)
    stock(wrapper, kernel, *args, **kwargs)


@_WATCH.wraps("torch._inductor.scheduler.Scheduler.codegen_extern_call", until=_UNTIL)
def watched_library_call(stock: Callable[..., Any], scheduler: Any, node: Any) -> None:
    """Notes each graph node that becomes a call of ATen or of a library, and so is in no generated kernel."""
    if _WATCH.state.graphs and node.node.fx_node:
        _WATCH.state.graphs[-1].library_calls[node.node.fx_node] = None
    stock(scheduler, node)


@_BREAKS.wraps(
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break",
    until="Dynamo's list of graph breaks also holds those that make it skip a whole function",
)
def watched_graph_break(stock: Callable[..., Any], tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
    """Notes where and why Dynamo ends a graph. It would only write that to its log."""
    stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
    _BREAKS.state.append(("".join(traceback.format_list(stack)), str(exc).strip().partition("\n")[0]))
    stock(tracer, code_options, reason, exc)
