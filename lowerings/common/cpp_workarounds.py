"""Keeps our portable forms away from loops that stock's C++ generator makes very slow."""

from typing import Any

import torch
from torch._inductor.virtualized import ops

from inductor_ext.codegen.common.target import Target


def fills_no_vector(target: Target, run: int) -> bool:
    """Whether a reduction must stay scalar, given that ``run`` of its results have their terms side by side in memory.

    If the vectorised dimension is shorter than a vector, the C++ generator counts no outer iterations. It then starts
    its threads anew for each result, which can take 100 times as long. This test can go when stock rounds that count
    up.
    """
    return 1 < run < target.vector_lanes


def unvectorised(value: Any) -> Any:
    """Returns ``value`` unchanged, but makes the C++ generator leave its loop scalar.

    The generator vectorises no loop that holds an int16. This trick can go when IR can ask for a scalar loop.
    """
    either = ops.to_dtype(ops.to_dtype(ops.eq(value, value), torch.int16), torch.bool)
    return ops.where(either, value, value)
