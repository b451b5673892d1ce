"""``explain``: tells what became of each op in a function, and why."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import RenderableType
from rich.table import Table

from inductor_ext._core.blame import users_line
from inductor_ext._core.compat.watching import FusedGroup, watching_codegen, watching_graph_breaks
from inductor_ext._core.decisions import Choice, Decision, collecting_decisions
from inductor_ext._core.settings import Settings
from inductor_ext._measure.caches import without_graph_caches
from inductor_ext._reports.leftovers import LeftOp, left_ops, names_of
from inductor_ext._reports.module_text import kernel_sources
from inductor_ext._reports.report import Report, one_line, plain, some_of
from inductor_ext._reports.subject import Subject, keyword_inputs
from inductor_ext.lowerings import FAMILIES

Item = TypeVar("Item")
Row = tuple[str, str]  # It holds a count, and the text beside it.

_COUNT_COLUMNS = 6
_TRANSFERS = ("uploads", "downloads", "midway", "resident")
_TRANSFERS_TEXT = (
    "Tensors that each call moves to the Vulkan device: {uploads}. From it: {downloads}. Of those, in the middle of a"
    " graph: {midway}. Frozen weights that stay there: {resident}."
)
_GRAD_MODES = {
    "enabled": "with gradients enabled, as in training; for inference, call it under torch.no_grad()",
    "no_grad": "under torch.no_grad()",
    "inference_mode": "under torch.inference_mode()",
}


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


@dataclass(frozen=True)
class GraphBreak:
    file: str | None
    line: int | None
    code: str | None
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    kind = "explain"

    ops: list[ExplainedOp]
    kernels: dict[str, str]  # It holds the source of every generated kernel, by name.
    graphs: list[str]  # It holds the whole generated module of each graph.
    left: list[LeftOp]
    graph_breaks: list[GraphBreak]
    grad_mode: str  # It is a key of ``_GRAD_MODES``.
    backward: bool
    transfers: dict[str, int]  # Its keys are ``_TRANSFERS``. It is empty if no graph uses a Vulkan device.

    def _parts(self, width: int) -> Iterator[RenderableType]:
        work = "and the backward, with gradients enabled" if self.backward else _GRAD_MODES[self.grad_mode]
        yield plain(f"It ran the forward {work}.")
        given_away = (Choice.STOCK.value, Choice.ATEN.value)
        ours = [op for op in self.ops if op.choice not in given_away]
        if not ours:
            yield plain("No op of inductor-ext's was compiled." if self.graphs else "No graph was compiled.")
        room = width - _COUNT_COLUMNS
        declined = _op_rows([op for op in self.ops if op.choice in given_away], room)
        sections = {
            "Lowered by inductor-ext": _op_rows(ours, room),
            "Left to stock or a library": [*declined, *_left_rows(self.left)],
            "Graph breaks": [("", f"{_heading('', each, room)}\n{each.reason}") for each in self.graph_breaks],
        }
        for title, rows in sections.items():
            if rows:
                yield plain(f"\n{title}")
                yield _listed(rows)
        if self.transfers:
            yield plain("\n" + _TRANSFERS_TEXT.format(**self.transfers))
        if not self.graph_breaks:
            yield plain("\nThere was no graph break.")


def explain(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **inputs: Any,
) -> Explanation:
    """Compiles and runs ``fn(*args, **inputs, **kwargs)``, and tells what became of each op and why.

    ``dynamic``, ``mode`` and ``options`` are ``torch.compile``'s, so an input with such a name goes into ``kwargs``.
    Tensors, modules and compiled functions are left as they were.
    """
    Settings.read(options or {}, FAMILIES)  # A bad option should raise here, and not inside Dynamo's exception.
    with (
        Subject(fn, args, backward, keyword_inputs(inputs, kwargs)) as subject,
        subject.compiled("inductor_ext", dynamic, mode, options) as compiled,
        without_graph_caches(),
        collecting_decisions() as decisions,
        watching_codegen() as graphs,
        watching_graph_breaks() as breaks,
    ):
        subject.call(compiled)
    # Each graph numbers its kernels from zero.
    prefixes = [f"{number}/" * (len(graphs) > 1) for number in range(len(graphs))]
    groups = [FusedGroup(prefix + each.kernel, each.nodes) for prefix, g in zip(prefixes, graphs) for each in g.groups]
    sources = {
        prefix + name: text for prefix, g in zip(prefixes, graphs) for name, text in kernel_sources(g.source).items()
    }
    launched = {group.kernel for group in groups}
    return Explanation(
        [_explained(each, groups) for each in decisions],
        {name: text for name, text in sources.items() if name in launched},
        [graph.source for graph in graphs],
        left_ops(graphs, decisions),
        # Dynamo meets a break once more in each function around it.
        list(dict.fromkeys(GraphBreak(*users_line(stack_trace), reason) for stack_trace, reason in breaks)),
        _grad_mode(backward),
        backward,
        {kind: sum(g.transfers[kind] for g in graphs) for kind in _TRANSFERS if any(g.transfers for g in graphs)},
    )


def _grad_mode(backward: bool) -> str:
    if backward or torch.is_grad_enabled():
        return "enabled"
    return "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"


def _explained(decision: Decision, groups: Sequence[FusedGroup]) -> ExplainedOp:
    hosts = [group for group in groups if decision.node in group.nodes]
    return ExplainedOp(
        str(decision.op).removesuffix(".default"),
        decision.family,
        decision.operand,
        *users_line(decision.stack_trace),
        decision.choice.value,
        decision.reason,
        list(dict.fromkeys(group.kernel for group in hosts)),
        names_of([node for group in hosts for node in group.nodes if node is not decision.node]),
    )


def _op_rows(ops: Sequence[ExplainedOp], room: int) -> list[Row]:
    """Returns one row for all the ops that come from one line and were treated alike, as in a model's equal layers."""
    rows = []
    for group in _grouped(ops, lambda op: (op.op, op.file, op.line, op.choice, _without_launch_plan(op))):
        first, operands = group[0], list(dict.fromkeys(op.operand for op in group))
        fused = list(dict.fromkeys(name for op in group for name in op.fused_with))
        details = f"{first.choice}: {_without_launch_plan(first)}. On {some_of(operands, 1)}"
        heading = _heading(first.op.removeprefix("inductor_ext."), first, room)
        rows.append((str(len(group)), f"{heading}\n{details}{f', fused with {some_of(fused)}' * bool(fused)}."))
    return rows


def _left_rows(left: Sequence[LeftOp]) -> Iterator[Row]:
    for group in _grouped(left, lambda op: (op.by, op.reason)):
        first, names = group[0], some_of([op.op for op in group])
        # One generated kernel holds several ops, so their counts do not add up.
        count = str(sum(op.calls for op in group)) if first.by == "library" else ""
        yield count, f"{names}\n{first.by}: {first.reason}."


def _without_launch_plan(op: ExplainedOp) -> str:
    """Returns the reason without the tile sizes that follow it, which differ from shape to shape."""
    return op.reason.partition("; ")[0] if op.choice == Choice.TILE_KERNEL else op.reason


def _heading(name: str, place: ExplainedOp | GraphBreak, room: int) -> str:
    where = f"{Path(place.file).name}:{place.line}  {place.code}" if place.file else ""
    return one_line("  ".join(filter(None, [name, where])), room)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _listed(rows: Sequence[Row]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", width=_COUNT_COLUMNS - 1)
    grid.add_column(overflow="fold")
    for count, text in rows:
        grid.add_row(f"{count}x" if count else "-", plain(text))
    return grid
