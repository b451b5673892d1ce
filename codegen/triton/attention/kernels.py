"""The forward kernels of attention.

A program holds a block of queries and walks along the keys. For each query it keeps ``top``, the largest input of the
softmax so far, and ``total``, the sum of ``exp(input - top)``. When ``top`` rises, the sums so far are scaled down.
``top`` never goes below the lowest finite value, so a dead row has a total of exactly zero, and no other row has.
"""

from collections.abc import Sequence

import sympy
import torch

from inductor_ext.codegen.common.attention import (
    INVERSE_TOTAL,
    LOG2_E,
    LOG_TOTAL,
    PROBABILITY,
    TOP,
    TOTAL,
    Softmax,
    Work,
    outweighs_hidden_keys,
)
from inductor_ext.codegen.common.formula import Term, load
from inductor_ext.codegen.triton.attention.plan import AttentionPlan
from inductor_ext.codegen.triton.attention.tiles import Inputs, Place
from inductor_ext.codegen.triton.attention.walk import Run, Step, WalkProgram
from inductor_ext.codegen.triton.tile.kernel import TileKernel


def _exp(difference: str) -> str:
    """The subtraction comes before the change of base, which would overflow for a mask of the lowest finite value."""
    return f"tl.exp2(({difference}) * {LOG2_E!r})"


class Forward(WalkProgram):
    """Computes attention. If the keys are shared among parts, it stores the sums, tops and totals for ``Merge``."""

    @property
    def softmax(self) -> Softmax:
        assert self.work.softmax
        return self.work.softmax

    def write(self, k: TileKernel) -> None:
        output = self.work.results[0]
        self.hold(k, [self.softmax.input, output.term])
        sums, runs = self.new_sums(output), self.runs()
        self._start_rows()
        for step in self.steps(runs):
            self._add_block(step, sums)
        if self.work.spans:
            runs.append(self._hidden_blocks(runs[-1]))
            for step in self.steps(runs[-1:]):
                self._add_block(step, sums)
        if self.plan.parts > 1:
            self._store_all(sums)
        elif self.softmax.is_linear:
            self._finish(sums)
        else:
            self._add_sink(())
            self._weigh_probabilities(runs, sums)

    def _start_rows(self) -> None:
        self.k.line(f"top = tl.full([{self.plan.held}], {torch.finfo(torch.float32).min!r}, tl.float32)")
        self.k.line("total = tl.zeros_like(top)")

    def _add_block(self, step: Step, sums: Sequence[str]) -> None:
        k = self.k
        inputs = step.tiles.compute(self.softmax.input, self.shape)
        if step.inside:
            inputs = k.let("inputs", f'tl.where({step.inside}, {inputs}, float("-inf"))')
        raised = k.let("raised", f"tl.maximum(top, tl.max({inputs}, 1))")
        weights, decay = (
            k.let("weights", _exp(f"{inputs} - {raised}[:, None]")),
            k.let("decay", _exp(f"top - {raised}")),
        )
        k.line(f"total = total * {decay} + tl.sum({weights}, 1)")
        k.line(f"top = {raised}")
        if self.softmax.is_linear:
            step.tiles.give(PROBABILITY, weights)
            self.weigh(step, self.work.results[0], sums, f"{decay}[:, None]")

    def _hidden_blocks(self, edges: Run) -> Run:
        """Returns the blocks that the masks hide. The run is empty unless those blocks have a weight in some row."""
        rows = self.held.within(Place())
        rows.give(TOP, "top[:, None]")
        fails = f"~{rows.compute(outweighs_hidden_keys(TOP), [self.plan.held, 1])}"
        is_needed = f"tl.max(({' & '.join(filter(None, [fails, self.place.inside]))}).to(tl.int32))"
        start = self.k.index("begin", f"{edges.start} * (1 - {self.k.let('is_needed', is_needed)})")
        end = self.k.index("end", f"tl.where(is_needed != 0, {self.k.text(self.walked.blocks)}, {edges.end})")
        return Run(start, end, gap=(edges.start, edges.end), is_pipelined=False)

    def _add_sink(self, sums: Sequence[str]) -> None:
        if self.softmax.sink:
            sink = self.k.let("logit", f"tl.sum({self.held.compute(self.softmax.sink, [self.plan.held, 1])}, 1)")
            self._merge(sums, sink, "1.0", ())

    def _merge(self, sums: Sequence[str], top: str, total: str, others: Sequence[str]) -> None:
        """Adds the sums of further keys, which are relative to another top."""
        k = self.k
        raised = k.let("raised", f"tl.maximum(top, {top})")
        decay, weight = (k.let("decay", _exp(f"{each} - {raised}")) for each in ("top", top))
        k.line(f"total = total * {decay} + {total} * {weight}")
        k.line(f"top = {raised}")
        for number, name in enumerate(sums):
            k.line(
                f"{name} = {name} * {decay}[:, None]" + (f" + {others[number]} * {weight}[:, None]" if others else "")
            )

    def _inverse_total(self) -> str:
        inverse = "tl.where(total == 0.0, 0.0, 1.0 / total)" if self.softmax.is_safe else "1.0 / total"
        return self.k.let("inverse", f"({inverse})[:, None]")

    def _finish(self, sums: Sequence[str]) -> None:
        self._add_sink(sums)
        inverse = self._inverse_total()
        self._store_all([self.k.let("output", f"{each} * {inverse}") for each in sums])

    def _weigh_probabilities(self, runs: Sequence[Run], sums: Sequence[str]) -> None:
        """Walks the keys a second time, for weights that can only be computed from the finished probabilities."""
        inverse = self._inverse_total()
        for step in self.steps(runs):
            inputs = step.tiles.compute(self.softmax.input, self.shape)
            step.tiles.give(PROBABILITY, f"{_exp(f'{inputs} - top[:, None]')} * {inverse}")
            self.weigh(step, self.work.results[0], sums)
        self._store_all(sums)

    def _store_all(self, outputs: Sequence[str]) -> None:
        for result in self.work.results:
            if result.matrix:
                self.store_chunks(result, outputs)
            else:
                self.store(self.k, result, self._of_each_row(result.term), self.place)

    def _of_each_row(self, term: Term) -> str:
        if term == INVERSE_TOTAL:
            return self._inverse_total()
        # For a dead row, the gradient kernels compute probabilities of zero from infinity, and NaN from -inf.
        log_total = 'tl.where(total == 0.0, float("inf"), tl.log2(total))' if self.softmax.is_safe else "tl.log2(total)"
        return {TOP: "top", TOTAL: "total", LOG_TOTAL: log_total}[term] + "[:, None]"


class Merge(Forward):
    """Joins the results of the parts. They are its last three tensors, and its output's matrix is the first of them."""

    def __init__(self, work: Work, inputs: Inputs, plan: AttentionPlan, parts: int) -> None:
        super().__init__(work, inputs, plan)
        self.name = "attention merge"
        self._parts = parts

    def write(self, k: TileKernel) -> None:
        output, count = self.work.results[0], len(self.inputs.tensors)
        assert output.matrix
        self.hold(k, [])
        sums, dims = self.new_sums(output), ((self.part - 1,), *((axis,) for axis in self.work.rows))
        self._start_rows()
        for part in range(self._parts):
            tiles = self.held.within(Place({self.part - 1: sympy.Integer(part)}))
            top, total = (
                k.let("partial", f"tl.sum({tiles.compute(load(number, dims, torch.float32), [self.plan.held, 1])}, 1)")
                for number in (count - 2, count - 1)
            )
            self._merge(sums, top, total, list(tiles.load(output.matrix, tiles.place, self.plan.held)))
        self._finish(sums)
