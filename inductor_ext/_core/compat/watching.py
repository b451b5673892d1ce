"""Watches Inductor generate code: which modules it writes, and which graph nodes end up in which kernel."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import fx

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
    module: ModuleType | None = None
    source: str = ""


@dataclass
class _Log:
    graphs: list[GeneratedGraph] = field(default_factory=list)
    # For each fused scheduler node since the last launch, it holds the graph nodes that it computes.
    scheduled: dict[Any, list[fx.Node]] = field(default_factory=dict)


_WATCH: PatchSet[_Log] = PatchSet("watch on code generation")


@contextlib.contextmanager
def watching_codegen() -> Iterator[list[GeneratedGraph]]:
    """Collects the graphs for which this thread generates code."""
    with _WATCH.applied(log := _Log()):
        yield log.graphs


def note_launch(kernel: str) -> None:
    """Gives ``kernel`` the nodes that were scheduled since the last launch, if this thread is being watched."""
    if _WATCH.is_applied:
        log = _WATCH.state
        if log.graphs:
            log.graphs[-1].groups += [FusedGroup(kernel, nodes) for nodes in log.scheduled.values()]
        log.scheduled.clear()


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
