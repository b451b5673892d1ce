"""Finds the softmaxes and their gradients in a graph, in the forms into which stock decomposes them."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import stems_from
from inductor_ext.lowerings.common.graph_edits import call_in_same_pass
from inductor_ext.lowerings.common.provenance import CAST, dtype_of

aten = torch.ops.aten


class Decomposed(NamedTuple):
    """A plain softmax, ``exp(scores - top) / normaliser``, or a log-softmax, ``scores - top - normaliser``."""

    result: fx.Node
    scores: fx.Node
    dim: int
    top: fx.Node
    shifted: fx.Node  # This is ``scores - top``.
    normaliser: fx.Node
    steps: tuple[fx.Node, ...]  # These are all of its nodes that follow the scores.

    @property
    def is_log(self) -> bool:
        return self.normaliser.target is aten.log.default

    @property
    def shares_steps(self) -> bool:
        """Whether another op reads one of its steps. The partitioner may save the two numbers of each row."""
        may_be_saved = (self.top, self.normaliser) if _is_guard(self.scores) else ()
        return any(
            user not in self.steps and not (user.op == "output" and step in may_be_saved)
            for step in self.steps
            for user in step.users
            if step is not self.result and user.target is not aten.sym_size.int
        )


class DecomposedGradient(NamedTuple):
    """The gradient of the scores, from the gradient and the value of a softmax's or a log-softmax's result."""

    result: fx.Node
    grad: fx.Node
    output: fx.Node
    dim: int
    total: fx.Node  # This is the sum along each row.
    is_log: bool


def _operand(node: Any, op: Any, number: int = 0) -> Any:
    return node.args[number] if isinstance(node, fx.Node) and node.target is op else None


def _dim_of(reduction: Any) -> int:
    return reduction.args[1][0] % max(reduction.meta["val"].dim(), 1)


def has_rows(result: fx.Node, dim: int) -> bool:
    """Whether ``result`` is not empty, and has several elements along ``dim``."""
    x = result.meta["val"]
    return x.dim() > 0 and not guard_or_false(x.numel() == 0) and not guard_or_false(x.shape[dim] == 1)


def safe_softmax_operands(node: fx.Node) -> tuple[fx.Node, int] | None:
    """Matches ``where(all(x == -inf, dim), 0, softmax(x, dim))``, in which ``all`` has become ``not any not``."""
    if not stems_from(node, aten._safe_softmax):
        return None
    any_live = _operand(_operand(node, aten.where.self), aten.logical_not.default)
    x = _operand(_operand(_operand(any_live, aten.any.dim), aten.logical_not.default), aten.eq.Scalar)
    return x and (x, any_live.args[1])


def decomposed_softmax(node: Any) -> Decomposed | None:
    if node.target not in (aten.div.Tensor, aten.sub.Tensor) or not stems_from(node, aten._softmax, aten._log_softmax):
        return None
    first, normaliser = node.args
    is_log = node.target is aten.sub.Tensor
    total = _operand(normaliser, aten.log.default) if is_log else normaliser
    exponentials = _operand(total, aten.sum.dim_IntList)
    shifted = _operand(exponentials, aten.exp.default)
    top = _operand(shifted, aten.sub.Tensor, 1)
    scores = _operand(top, aten.amax.default)
    if not scores or scores is not shifted.args[0] or first is not (shifted if is_log else exponentials):
        return None
    steps = top, shifted, exponentials, total, normaliser, node
    return Decomposed(node, scores, _dim_of(top), top, shifted, normaliser, steps)


def decomposed_gradient(node: Any) -> DecomposedGradient | None:
    if stems_from(node, aten._softmax_backward_data) and node.target is torch.ops.prims.fma.default:
        negated, total, product = node.args
        output, summed = _operand(negated, aten.neg.default), _operand(total, aten.sum.dim_IntList)
        if output and summed is product and output is _operand(product, aten.mul.Tensor, 1):
            return DecomposedGradient(node, product.args[0], output, _dim_of(total), total, is_log=False)
    if stems_from(node, aten._log_softmax_backward_data) and node.target is aten.sub.Tensor:
        grad, product = node.args
        output = _operand(_operand(product, aten.mul.Tensor), aten.exp.default)
        if output and _operand(total := product.args[1], aten.sum.dim_IntList) is grad:
            return DecomposedGradient(node, grad, output, _dim_of(total), total, is_log=True)
    return None


def guard_scores(top: Any) -> None:
    """Adds the smallest normal number to the scores whose maximum ``top`` is, if it belongs to a softmax.

    The backward may compute the scores again and subtract the saved maximum. The addition keeps a product in the scores
    from merging with that subtraction, as ``nearly_unmerged`` explains. It also keeps away stock's own remedy, a
    pattern that would take the softmax apart. And no ``amax`` of the user's is then equal to ``top``, which our kernel
    may therefore compute in its own way.
    """
    scores = top.args[0]
    if not stems_from(top, aten._softmax, aten._log_softmax) or _is_guard(scores):
        return
    guard = call_in_same_pass(top, aten.add.Tensor, scores, torch.finfo(scores.meta["val"].dtype).tiny)
    for node in (top, *top.users):
        node.replace_input_with(scores, guard)


def _is_guard(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and stems_from(node, aten._softmax, aten._log_softmax)


def bare(operand: Any) -> fx.Node:
    """Returns ``operand`` without its guard and its cast from half precision, both of which our kernels add again."""
    operand = operand.args[0] if _is_guard(operand) else operand
    source = _operand(operand, CAST)
    return source if source and dtype_of(source) in HALF_DTYPES and dtype_of(operand) is torch.float32 else operand
