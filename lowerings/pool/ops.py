"""Defines our adaptive pooling ops, and puts them and the fixed pools in the place of ATen's while a graph is traced.

Our ops pool the last ``len(output_size)`` dimensions. ATen has already turned a 1-d pool into a 2-d one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from inductor_ext._core import decisions
from inductor_ext._core.decisions import Choice
from inductor_ext.lowerings.common.family import Family, Probe, Stage, define_op
from inductor_ext.lowerings.common.memory_formats import empty_with_plane, has_channels_last
from inductor_ext.lowerings.common.separable import concat
from inductor_ext.lowerings.pool import global_pools, routes
from inductor_ext.lowerings.pool.fixed import ops as fixed

aten = torch.ops.aten

AVG = {2: aten._adaptive_avg_pool2d.default, 3: aten._adaptive_avg_pool3d.default}
MAX = {2: aten.adaptive_max_pool2d.default, 3: aten.adaptive_max_pool3d.default}
AVG_BACKWARD = {2: aten._adaptive_avg_pool2d_backward.default, 3: aten._adaptive_avg_pool3d_backward.default}
MAX_BACKWARD = {2: aten.adaptive_max_pool2d_backward.default, 3: aten.adaptive_max_pool3d_backward.default}


def eager_writes_channels_last(x: Tensor, rank: int) -> bool:
    """Whether eager gives a pool of ``x`` a channels-last result, which only its batched 2-d pools can have."""
    return rank == 2 and has_channels_last(x, rank)


def _pooled(x: Tensor, size: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    return empty_with_plane(x, size, eager_writes_channels_last(x, len(size)), dtype)


avg_pool = define_op(
    "adaptive_avg_pool(Tensor x, SymInt[] output_size) -> Tensor",
    eager=lambda x, size: AVG[len(size)](x, size),
    fake=_pooled,
    lowering=routes.lower_forward,
    why_aten=routes.why_aten,
)
max_pool = define_op(
    "adaptive_max_pool(Tensor x, SymInt[] output_size) -> (Tensor, Tensor)",
    eager=lambda x, size: MAX[len(size)](x, size),
    fake=lambda x, size: (_pooled(x, size), _pooled(x, size, torch.int64)),
    lowering=routes.lower_forward,
    why_aten=routes.why_aten,
)
# Our gradients take only the size of the input, so that training need not keep the input alive.
avg_pool_backward = define_op(
    "adaptive_avg_pool_backward(Tensor grad, SymInt[] plane, bool channels_last) -> Tensor",
    eager=lambda grad, plane, last: AVG_BACKWARD[len(plane)](grad, empty_with_plane(grad, plane, last)),
    fake=empty_with_plane,
    lowering=lambda grad, plane, last: routes.lower_gradient(grad, None, plane, last),
    why_aten=lambda grad, plane, last: routes.why_aten(grad, plane),
)
max_pool_backward = define_op(
    "adaptive_max_pool_backward(Tensor grad, Tensor indices, SymInt[] plane, bool channels_last) -> Tensor",
    eager=lambda grad, indices, plane, last: MAX_BACKWARD[len(plane)](
        grad, empty_with_plane(grad, plane, last), indices
    ),
    fake=lambda grad, indices, plane, last: empty_with_plane(grad, plane, last),
    lowering=routes.lower_gradient,
    why_aten=lambda grad, indices, plane, last: routes.why_aten(grad, plane),
)


def _forward(ours: OpOverload, rank: int, x: Tensor, size: Sequence[Any]) -> Any:
    return ours(x, list(size) * rank if len(size) == 1 else size)


def why_not_its_gradient(rank: int, grad: Tensor, x: Tensor, *indices: Tensor) -> str | None:
    fits = (grad.dim(), grad.shape[:-rank], grad.dtype, grad.device) == (x.dim(), x.shape[:-rank], x.dtype, x.device)
    fits = fits and all(
        (each.shape, each.dtype, each.device) == (grad.shape, torch.int64, x.device) for each in indices
    )
    return None if fits else "the gradient does not fit the input"


def _backward(ours: OpOverload, rank: int, grad: Tensor, x: Tensor, *indices: Tensor) -> Any:
    if reason := why_not_its_gradient(rank, grad, x, *indices):
        decisions.record(ours, grad, Choice.ATEN, reason)
        return NotImplemented
    return ours(grad, *indices, x.shape[-rank:], eager_writes_channels_last(x, rank))


def _gradient_of_fixed_maxima(x: Tensor, grad: Tensor) -> Tensor:
    rows, columns = torch.arange(3, device=x.device) * 7 + 1, torch.arange(4, device=x.device) * 7
    return aten.adaptive_max_pool2d_backward(grad, x, (rows[:, None] * 27 + columns).expand(grad.shape).contiguous())


_IMAGE, _POOLED = (1, 2, 20, 27), (1, 2, 3, 4)

FAMILY = Family(
    ops=[avg_pool, max_pool, avg_pool_backward, max_pool_backward, *fixed.OPS],
    probes={
        "adaptive average pool": Probe(avg_pool, lambda x: F.adaptive_avg_pool2d(x, (3, 4)), [_IMAGE]),
        "average pool backward": Probe(avg_pool_backward, aten._adaptive_avg_pool2d_backward, [_POOLED, _IMAGE]),
        "adaptive max pool": Probe(max_pool, lambda x: F.adaptive_max_pool2d(x, (3, 4), True), [_IMAGE]),
        "max pool backward": Probe(max_pool_backward, _gradient_of_fixed_maxima, [_IMAGE, _POOLED]),
        **fixed.PROBES,
    },
    helper_ops=[fixed.max_pool_indices],
    decompositions={
        **{op: functools.partial(_forward, avg_pool, rank) for rank, op in AVG.items()},
        **{op: functools.partial(_forward, max_pool, rank) for rank, op in MAX.items()},
        **{op: functools.partial(_backward, avg_pool_backward, rank) for rank, op in AVG_BACKWARD.items()},
        **{op: functools.partial(_backward, max_pool_backward, rank) for rank, op in MAX_BACKWARD.items()},
        **fixed.DECOMPOSITIONS,
    },
    recognisers={
        Stage.EARLY_JOINT: [fixed.recognise_own_indices],
        Stage.POST_GRAD: [
            functools.partial(global_pools.recognise, avg_pool, max_pool),
            functools.partial(concat.recognise, fixed.OPS),
        ],
    },
)
