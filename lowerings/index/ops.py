"""Declares the family."""

import functools

import torch
from torch import Tensor, fx

from inductor_ext._core.nodes import example_of
from inductor_ext.lowerings.asserts.offenders import check_range
from inductor_ext.lowerings.common.family import Family, Probe, Stage
from inductor_ext.lowerings.index import checks, marks
from inductor_ext.lowerings.index.rules import RULES

# Each call that checks real numbers has one of these words in its name.
_CHECKS_OF_REALS = ("bernoulli", "binary_cross_entropy", "multinomial", "normal", "poisson")


def _may_be_checked(node: fx.Node) -> bool:
    values = map(example_of, node.all_input_nodes)
    takes_indices = any(isinstance(each, Tensor) and each.dtype in (torch.int32, torch.int64) for each in values)
    return takes_indices or any(word in str(node.target) for word in _CHECKS_OF_REALS)


FAMILY = Family(
    ops=[check_range],
    helper_ops=[marks.valid_indices, marks.valid_reals],
    probes={
        "index check": Probe(
            check_range, lambda x: x.index_select(-1, (x[0, 0] > 0).long().cumsum(0) // 2), [(2, 4, 40)]
        )
    },
    prepare=marks.mark_classes,
    shows_line=_may_be_checked,
    decompositions={op: functools.partial(marks.call_with_marks, op) for op in RULES},
    claims=marks.is_users_op,
    passes={Stage.EARLY_JOINT: checks.replace_marks},
)
