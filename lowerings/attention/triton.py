"""Prepares the operands of an attention kernel, and plans and launches it."""

import dataclasses
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock

from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.attention import (
    DELTA,
    TOP,
    TOTAL,
    Kind,
    Matrix,
    Result,
    Work,
    outweighs_hidden_keys,
)
from inductor_ext.codegen.common.formula import constant, load, where
from inductor_ext.codegen.common.target import TritonTarget
from inductor_ext.codegen.triton.attention.gradient_kernels import Products, Sum
from inductor_ext.codegen.triton.attention.kernels import Forward, Merge
from inductor_ext.codegen.triton.attention.mask_kernel import MaskScan
from inductor_ext.codegen.triton.attention.plan import (
    SMALLEST_BLOCK,
    AttentionPlan,
    plan_attention,
    plan_mask_scan,
)
from inductor_ext.codegen.triton.attention.program import AttentionProgram
from inductor_ext.codegen.triton.attention.tiles import Inputs
from inductor_ext.codegen.triton.tile.buffer import Output, launch
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.attention.shapes import shape_to_plan
from inductor_ext.lowerings.attention.staging import stage
from inductor_ext.lowerings.common.ir_builders import Index, realized


def forward(case: KernelCase) -> list[ir.TensorBox]:
    plan = plan_attention(shape_to_plan(case))
    work, inputs = case.work, stage(case, plan)
    if plan.parts == 1:
        return _launch(Forward(work, inputs, plan))
    output, part = work.results[0], len(inputs.sizes) - 1
    assert output.matrix and work.softmax
    dims = ((part,), *((axis,) for axis in work.rows))
    wide = (*dims, (output.matrix.feature,))
    partial = (
        output._replace(dims=wide, dtype=torch.float32, order=tuple(range(len(wide))), scale=1.0),
        *(Result(term, dims, torch.float32, tuple(range(len(dims)))) for term in (TOP, TOTAL)),
    )
    parts = _launch(Forward(work._replace(results=partial), inputs, plan))
    sums = Matrix(load(len(inputs.tensors), wide, torch.float32), output.matrix.feature, torch.float32)
    results = tuple(each._replace(matrix=each.matrix and sums) for each in work.results)
    merged = Work(Kind.FORWARD, work.rows, work.rows, (), results, softmax=work.softmax)
    inputs = Inputs(case.device, [*inputs.tensors, *map(case.inlined, parts)], [*inputs.sizes, sympy.S.One])
    return _launch(Merge(merged, inputs, AttentionPlan(SMALLEST_BLOCK, SMALLEST_BLOCK, 4, 1), parts=plan.parts))


def gradients(case: KernelCase) -> list[ir.TensorBox]:
    plan = plan_attention(shape_to_plan(case))
    if case.work.kind is Kind.OVER_QUERIES and case.work.spans:
        case = (
            dataclasses.replace(case, work=case.work._replace(spans=None, top=None))
            if plan.packs_groups
            else _with_worst_top(case)
        )
    work, inputs = case.work, stage(case, plan)
    part = len(inputs.sizes) - 1

    def is_shared(result: Result) -> bool:
        return plan.parts > 1 and not (work.output and result.term == DELTA)

    def of_one_part(result: Result) -> Result:
        order = (0, *(dim + 1 for dim in result.order))
        return result._replace(dims=((part,), *result.dims), dtype=torch.float32, order=order)

    stored = work._replace(results=tuple(of_one_part(each) if is_shared(each) else each for each in work.results))
    outputs = _launch((Sum if work.kind is Kind.SUM else Products)(stored, inputs, plan))
    return [
        stock.to_dtype(stock.sum_(output, [0]), result.dtype) if is_shared(result) else output
        for output, result in zip(outputs, work.results, strict=True)
    ]


def spans(*args: Any) -> list[ir.TensorBox]:
    case = KernelCase.of(*args)
    work = case.work
    is_uniform = all(each.term.axes.isdisjoint(work.keys) for each in work.results)
    plan = plan_mask_scan(
        hint(case.extent(work.rows)),
        1 if is_uniform else hint(case.extent(work.keys)),
        TritonTarget(case.device).multiprocessors,
    )
    return _launch(MaskScan(work, stage(case, plan), plan))


def _launch(program: AttentionProgram) -> list[ir.TensorBox]:
    main, *others = (
        Output(list(map(program.inputs.extent, each.dims)), each.order, each.dtype) for each in program.work.results
    )
    return launch(program, main.size, main.order, [main.dtype], others)


def _with_worst_top(case: KernelCase) -> KernelCase:
    """Gives a kernel that walks the queries one top for all of them, which lets it skip only if each of theirs does."""
    work = case.work
    assert work.top
    walked = (*work.groups, *work.queries)
    dims = tuple((axis,) for axis in work.rows if axis not in walked)
    verdict = where(outweighs_hidden_keys(work.top), constant(0), constant(-torch.inf))

    def term(index: Index, inner: Index) -> Any:
        return case.evaluation([*dims, walked], [*index, *inner])(verdict)

    size, kind = list(map(case.extent, dims)), torch.float32
    worst = realized(ir.Reduction.create(case.device, kind, kind, term, size, [case.extent(walked)], "sum"))
    return dataclasses.replace(
        case, tensors=[*case.tensors, worst], work=work._replace(top=load(len(case.tensors), dims, kind))
    )
