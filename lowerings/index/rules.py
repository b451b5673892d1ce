"""Says which operands of an ATen op eager checks, and for which range."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Indices(NamedTuple):
    """Each element of ``operand`` must be a position along an axis of ``size``."""

    operand: Tensor
    size: Any
    may_be_negative: bool = False
    noun: str = "index"


class Reals(NamedTuple):
    """Each element of ``operand`` must lie between zero and ``highest``, both included."""

    operand: Tensor
    noun: str
    highest: float = 1.0


Rule = Callable[..., Sequence[Indices | Reals]]


def _extent(x: Tensor, dim: int) -> Any:
    return x.shape[dim] if x.dim() else 1


def _along_axis(x: Tensor, dim: int, index: Tensor, *rest: Any) -> list[Indices]:
    return [Indices(index, _extent(x, dim))]


def _subscripts(x: Tensor, subscripts: Sequence[Tensor | None], *rest: Any) -> list[Indices]:
    def each_axis() -> Iterator[Indices]:
        dim = 0
        for subscript in subscripts:
            is_mask = subscript is not None and subscript.dtype in (torch.bool, torch.uint8)
            if subscript is not None and not is_mask:
                yield Indices(subscript, _extent(x, dim), may_be_negative=True)
            dim += subscript.dim() if subscript is not None and is_mask else 1

    return list(each_axis())


def _bags(table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> list[Indices]:
    return [Indices(indices, table.shape[0]), Indices(offsets, indices.numel() + 1, noun="offset")]


def _rows(table: Tensor, indices: Tensor, *rest: Any) -> list[Indices]:
    return [Indices(indices, table.shape[0])]


def _flat(x: Tensor, index: Tensor, *rest: Any) -> list[Indices]:
    return [Indices(index, x.numel(), may_be_negative=True)]


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[Any], *rest: Any) -> list[Indices]:
    return [Indices(indices, math.prod(size))]


def _deviations(mean: Any, std: Tensor) -> list[Reals]:
    return [Reals(std, "standard deviation", math.inf)]


_ALONG_AXIS = (
    *(aten.gather.default, aten.scatter_add.default, aten.scatter_reduce.two),
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce),
    *(aten.index_select.default, aten.index_add.default, aten.index_copy.default, aten.index_reduce.default),
)
# These ops always stay calls of ATen's kernels, which check their operands themselves.
LIBRARY_RULES: dict[Any, Rule] = {
    aten._embedding_bag.default: _bags,
    aten._embedding_bag_forward_only.default: _bags,
    aten.embedding_renorm.default: _rows,
    aten.bernoulli.Tensor: lambda x, chances: [Reals(chances, "probability")],
    aten.multinomial.default: lambda weights, *rest: [Reals(weights, "weight", torch.finfo(weights.dtype).max)],
    aten.poisson.default: lambda rates, *rest: [Reals(rates, "rate", math.inf)],
}
RULES: dict[Any, Rule] = {
    **LIBRARY_RULES,
    **dict.fromkeys(_ALONG_AXIS, _along_axis),
    **dict.fromkeys((aten.index.Tensor, aten.index_put.default, aten._index_put_impl.default), _subscripts),
    **dict.fromkeys((aten.take.default, aten.put.default), _flat),
    **dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), _unpooled),
    **dict.fromkeys((aten.normal.Tensor_Tensor, aten.normal.float_Tensor), _deviations),
    **dict.fromkeys(
        (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
        lambda x, dim, index, value: [Indices(index, _extent(x, dim), may_be_negative=True)],
    ),
    aten.embedding.default: _rows,
    aten.embedding_dense_backward.default: lambda grad, indices, rows, *rest: [Indices(indices, rows)],
    aten.bernoulli.default: lambda chances: [Reals(chances, "probability")],
    aten.binary_cross_entropy.default: lambda x, target, *rest: [Reals(x, "input"), Reals(target, "target")],
}
# Stock decomposes these losses into a gather or a scatter of the labels that are not ignored, and we check those.
LOSSES = (
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.nll_loss2d_forward, aten.nll_loss2d_backward),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward),
)
