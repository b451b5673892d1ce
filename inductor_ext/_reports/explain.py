"""``explain``: tells what became of each op of ours in a function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import fx

from inductor_ext._core.blame import users_line
from inductor_ext._core.compat.watching import FusedGroup, watching_codegen
from inductor_ext._core.decisions import Decision, collecting_decisions
from inductor_ext._core.families import family_of
from inductor_ext._core.settings import Settings
from inductor_ext._reports.module_text import kernel_sources
from inductor_ext._reports.report import Report, plain, table
from inductor_ext._reports.subject import Subject, without_graph_caches
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.common.graph_queries import is_view


@dataclass(frozen=True)
class ExplainedOp:
    op: str
    family: str | None
    operand: str  # This gives the type, shape and device of the first operand.
    file: str | None
    line: int | None
    code: str | None
    choice: str
    reason: str
    kernels: list[str]  # These are keys of ``Explanation.kernels``.
    fused_with: list[str]


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    kind = "explain"

    ops: list[ExplainedOp]
    kernels: dict[str, str]  # It holds the source of every generated kernel, by name.
    graphs: list[str]  # It holds the whole generated module of each graph.

    def _parts(self) -> Iterator[RenderableType]:
        if not self.ops:
            yield plain("No op of inductor-ext's was compiled." if self.graphs else "No graph was compiled.")
            return
        rows = [
            [
                f"{op.op}\n{op.operand}",
                f"{Path(op.file).name}:{op.line}\n{op.code}" if op.file else "",
                f"{op.choice}: {op.reason}",
                "\n".join(op.kernels),
                ", ".join(op.fused_with),
            ]
            for op in self.ops
        ]
        yield table(["op", "where", "choice", "kernels", "fused with"], rows, text_columns=5)


def explain(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Compiles and runs ``fn(*args)``, and tells what became of each op that the backend has a lowering for.

    The last three keywords are ``torch.compile``'s. Tensors, modules and compiled functions are left as they were.
    """
    Settings.read(options or {}, FAMILIES)  # A bad option should raise here, and not inside Dynamo's exception.
    with (
        Subject(fn, args, backward) as subject,
        subject.compiled("inductor_ext", dynamic, mode, options) as compiled,
        without_graph_caches(),
        collecting_decisions() as decisions,
        watching_codegen() as graphs,
    ):
        subject.call(compiled)
    # Each graph numbers its kernels from zero.
    prefixes = [f"{number}/" * (len(graphs) > 1) for number in range(len(graphs))]
    groups = [FusedGroup(prefix + each.kernel, each.nodes) for prefix, g in zip(prefixes, graphs) for each in g.groups]
    sources = {
        prefix + name: text for prefix, g in zip(prefixes, graphs) for name, text in kernel_sources(g.source).items()
    }
    launched = {group.kernel for group in groups}
    kernels = {name: text for name, text in sources.items() if name in launched}
    return Explanation([_explained(each, groups) for each in decisions], kernels, [graph.source for graph in graphs])


def _explained(decision: Decision, groups: Sequence[FusedGroup]) -> ExplainedOp:
    hosts = [group for group in groups if decision.node in group.nodes]
    others = [node for group in hosts for node in group.nodes if node is not decision.node and _computes(node)]
    file, line, code = users_line(decision.stack_trace)
    return ExplainedOp(
        str(decision.op).removesuffix(".default"),
        decision.family,
        decision.operand,
        file,
        line,
        code,
        decision.choice.value,
        decision.reason,
        list(dict.fromkeys(group.kernel for group in hosts)),
        list(dict.fromkeys(map(_name, sorted(others)))),
    )


def _computes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not is_view(node)


def _name(node: Any) -> str:
    """Returns the name by which the user knows the op, such as ``silu`` and not the ops that it decomposes into."""
    op = node.target if family_of(node.target) else node.meta.get("original_aten") or node.target
    return str(getattr(op, "overloadpacket", op)).rpartition(".")[2]
