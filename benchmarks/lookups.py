"""The ops whose operands the index family checks. Stock writes their kernels, so the rows show what a check costs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Lookup:
    """It takes a matrix, and a second operand that ``operand`` makes to suit that matrix."""

    fn: Callable[[Tensor, Tensor], Tensor]
    operand: Callable[[Tensor], Tensor]


def _each_row_once(x: Tensor) -> Tensor:
    return torch.randperm(x.shape[0], device=x.device)


def _any_columns(x: Tensor) -> Tensor:
    return torch.randint(x.shape[1], x.shape, device=x.device)


LOOKUPS = {
    "embedding": Lookup(lambda table, ids: F.embedding(ids, table) * 2, _each_row_once),
    "gather": Lookup(lambda x, columns: x.gather(1, columns), _any_columns),
    "columns": Lookup(lambda x, columns: x[:, columns], lambda x: _any_columns(x[:1])[0]),
    "add": Lookup(lambda x, rows: torch.zeros_like(x).index_add(0, rows, x), _each_row_once),
    "labels": Lookup(
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
        lambda logits: _any_columns(logits)[:, 0].contiguous(),
    ),
    "probabilities": Lookup(
        lambda logits, targets: F.binary_cross_entropy(logits.sigmoid(), targets, reduction="none"), torch.rand_like
    ),
}
