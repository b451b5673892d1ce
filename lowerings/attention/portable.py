"""The parts of attention that need no matrix product, as Inductor IR."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.formula import scaled
from inductor_ext.lowerings.attention.cases import KernelCase
from inductor_ext.lowerings.common.ir_builders import Index


def pointwise(case: KernelCase) -> list[ir.TensorBox]:
    (result,) = case.work.results

    def element(index: Index) -> Any:
        value = case.evaluation(result.dims, index)(scaled(result.term, result.scale))
        return ops.to_dtype(value, result.dtype, src_dtype=torch.float32)

    return [ir.Pointwise.create(device=case.device, dtype=result.dtype, inner_fn=element, ranges=case.shape(result))]
