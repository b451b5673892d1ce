"""Watches Inductor generate code: which modules it writes, and which graph nodes end up in which kernel."""

import ast
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from torch import fx
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import SchedulerNode

from inductor_ext.codegen.sycl.kernel import SyclKernel

_one_at_a_time = threading.RLock()
_DEFINES_A_KERNEL = ("async_compile.", "sycl_program.add(")


@dataclass(frozen=True)
class Loop:
    """What the scheduler fused. A C++ kernel may run several of these in turn."""

    kernel: str
    nodes: list[fx.Node]


@dataclass
class Graph:
    loops: list[Loop] = field(default_factory=list)
    module: ModuleType | None = None
    source: str = ""

    def kernel_sources(self) -> dict[str, str]:
        launched = {loop.kernel for loop in self.loops}
        return {name: text for name, text in kernel_sources(self.source).items() if name in launched}


def kernel_sources(module_source: str) -> dict[str, str]:
    """The source of each kernel in a generated module, by the kernel's name.

    A kernel is defined by a call whose longest string is its source. From torch 2.16 on, a Triton kernel is a decorated
    function of the module.
    """
    sources, lines = {}, module_source.split("\n")
    for statement in ast.parse(module_source).body:
        if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
            sources[statement.name] = "\n".join(lines[statement.decorator_list[0].lineno - 1 : statement.end_lineno])
        elif isinstance(statement, ast.Assign) and ast.unparse(statement.value).startswith(_DEFINES_A_KERNEL):
            texts = [str(each.value) for each in ast.walk(statement) if isinstance(each, ast.Constant)]
            sources[ast.unparse(statement.targets[0])] = max(texts, key=len, default="").strip("\n")
    return sources


@contextlib.contextmanager
def watching() -> Iterator[list[Graph]]:
    """Inductor has no hook between fusion and the names of kernels, so a few methods are wrapped meanwhile."""
    graphs: list[Graph] = []
    scheduled: dict[Any, list[fx.Node]] = {}  # since the last launch, by fused node
    thread = threading.current_thread()

    def compile_to_module(stock: Callable[..., Any], lowering: GraphLowering) -> Any:
        graph = Graph()
        graphs.append(graph)
        graph.module = stock(lowering)
        graph.source = Path(lowering.cache_path).read_text(encoding="utf-8")
        return graph.module

    def mark_run(stock: Callable[..., Any], node: SchedulerNode) -> None:
        assert node.node is not None
        scheduled.setdefault(node.scheduler.current_node, []).extend(node.node.get_origins())
        stock(node)

    def launch(stock: Callable[..., Any], caller: Any, name: str, *args: Any, **kwargs: Any) -> None:
        if graphs:
            graphs[-1].loops += [Loop(name, nodes) for nodes in scheduled.values()]
        scheduled.clear()
        stock(caller, name, *args, **kwargs)

    def wrapped(owner: type, name: str, ours: Callable[..., Any]) -> Any:
        stock = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs) if threading.current_thread() is thread else stock(*args, **kwargs)

        return mock.patch.object(owner, name, method)

    with (
        _one_at_a_time,
        wrapped(GraphLowering, "compile_to_module", compile_to_module),
        wrapped(SchedulerNode, "mark_run", mark_run),
        wrapped(PythonWrapperCodegen, "generate_kernel_call", launch),
        wrapped(SyclKernel, "call_kernel", launch),
    ):
        yield graphs
