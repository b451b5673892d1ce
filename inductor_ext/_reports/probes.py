"""Compiles and checks the probe of each op, to find out what the op becomes on a device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from inductor_ext._core.compat.watching import watching_codegen
from inductor_ext._core.decisions import Choice, collecting_decisions
from inductor_ext._core.families import family_of
from inductor_ext._measure.caches import without_graph_caches
from inductor_ext._reports import verdict
from inductor_ext._reports.subject import Subject, cause_of
from inductor_ext.lowerings import FAMILIES

PROBES = {name: probe for family in FAMILIES.values() for name, probe in family.probes.items()}


@dataclasses.dataclass(frozen=True)
class Cell:
    op: str
    device: str
    target: str
    choice: str | None = None
    reason: str | None = None
    generators: Sequence[str] = ()  # These generators wrote its kernels.
    fault: str | None = None


def try_out(name: str, device: str, options: Mapping[str, Any]) -> Cell:
    probe, cell = PROBES[name], Cell(name, device, options.get("ext.target", "auto"))
    generator = torch.Generator().manual_seed(0)
    # The inputs are short binary fractions, whose products are exact even in TF32.
    args = [torch.randint(-16, 16, list(shape), generator=generator).to(device) / 8 for shape in probe.shapes]
    try:
        with (
            Subject(probe.fn, args, backward=False) as subject,
            subject.compiled("inductor_ext", options={"ext.disable": "", **options}) as compiled,
            without_graph_caches(),
            collecting_decisions() as decisions,
            watching_codegen() as graphs,
        ):
            got, want = (verdict.Outcome.of(subject.call(fn), subject.state) for fn in (compiled, subject.eager))
    except Exception as error:  # Any failure is a result that the report has to show.
        return dataclasses.replace(cell, fault=cause_of(error))
    # A family may leave its op to stock on this target while the graph is traced, before our op exists.
    declined = (each for each in decisions if each.choice is Choice.STOCK and each.family == family_of(probe.op))
    decision = next((each for each in decisions if each.op is probe.op), next(declined, None))
    if not decision:
        return dataclasses.replace(cell, fault="the op did not reach its lowering")
    kernels = [group.kernel for graph in graphs for group in graph.groups if decision.node in group.nodes]
    generators = sorted({kernel.partition("_")[0] for kernel in kernels})
    is_lost = not kernels and decision.choice not in (Choice.ATEN, Choice.STOCK)
    fault = verdict.judge(got, want, 0, tolerance=1e-5).mismatch or (
        "it is in no generated kernel" if is_lost else None
    )
    return dataclasses.replace(
        cell, choice=decision.choice.value, reason=decision.reason, generators=generators, fault=fault
    )
