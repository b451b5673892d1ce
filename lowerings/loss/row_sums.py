"""Finds the sums along the rows that the gradient of a loss needs, without a pass over the rows.

The gradient of the logits is ``grad - exp(log_probabilities) * sum(grad)``, where ``grad`` is the gradient of the
log-probabilities. Autograd builds ``grad`` by scattering a number into a row of zeros, and adds a term for label
smoothing. We compare positions with the label in place of the scatter, and find the sum by algebra.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.dtypes import compute_dtype
from inductor_ext._core.nodes import packet_of, stems_from
from inductor_ext.lowerings.common.graph_edits import call_in_same_pass, erase_unused, replace
from inductor_ext.lowerings.common.graph_queries import has_same_shape, is_backward, is_pointwise, is_view
from inductor_ext.lowerings.common.provenance import CAST, ancestors, dtype_of, is_tensor
from inductor_ext.lowerings.index.checks import drop_check
from inductor_ext.lowerings.loss.axes import PERMUTE, RESHAPES, TO_SIZES, dim_before
from inductor_ext.lowerings.softmax.patterns import DecomposedGradient

aten, prims = torch.ops.aten, torch.ops.prims

_SCALINGS = (aten.neg.default, aten.mul.Scalar, aten.mul.Tensor, aten.div.Scalar, aten.div.Tensor)


def sum_rows_by_algebra(gradient: DecomposedGradient) -> bool:
    """Replaces the scatters that ``gradient`` reads, and tries to replace its sum. Returns whether the sum is gone."""
    return _Simplification(gradient).run()


class _Simplification:
    """Rewrites one gradient. Dimensions count from the end here, so that they hold for broadcast operands too."""

    def __init__(self, gradient: DecomposedGradient) -> None:
        self._gradient = gradient
        self._dtype = dtype_of(gradient.total)
        # These nodes are zero except at each row's label. The values are the dimension of the classes, and the sizes.
        self._one_hots: dict[fx.Node, tuple[int, list[Any]]] = {}
        self._spare: list[fx.Node] = []  # These nodes may have no user in the end.

    def run(self) -> bool:
        gradient = self._gradient
        terms = ancestors([gradient.grad], lambda node: is_backward(node) and _builds_gradient(node))
        for node in sorted(terms):
            if node.target in (aten.scatter.value, aten.scatter_add.default):
                self._compare_with_label(node)
        grad = gradient.total.all_input_nodes[0]
        if total := self._row_sums(grad, gradient.dim - grad.meta["val"].dim()):
            replace(gradient.total, total)
        erase_unused(self._spare)
        return total is not None

    def _compare_with_label(self, scatter: Any) -> None:
        """Replaces a scatter of one number into each row of zeros, together with a factor that follows it."""
        zeros, dim, labels, value = scatter.args
        rank, operands = scatter.meta["val"].dim(), scatter.all_input_nodes[1:]
        if not (rank and zeros.target is aten.full.default and zeros.args[1] == 0):
            return
        dim, sizes, result = dim % rank - rank, zeros.args[0], scatter
        if not all(_has_one_for_each_row(each, scatter, dim) for each in operands):
            return
        if scatter.target is aten.scatter.value:
            result, value = self._scaled(scatter, dim, sizes)
        device = scatter.meta["val"].device
        steps = {"start": 0, "step": 1, "dtype": dtype_of(labels), "device": device, "requires_grad": False}
        classes = self._call(result, prims.iota.default, sizes[dim], **steps)
        classes = self._call(result, aten.view.default, classes, [-1] + [1] * (-dim - 1))
        is_label = self._call(result, aten.eq.Tensor, classes, labels)
        one_hot = self._call(result, aten.where.self, is_label, value, self._constant(result, 0))
        self._one_hots[one_hot] = dim, sizes
        result.replace_all_uses_with(one_hot)
        self._spare.append(result)
        if stems_from(scatter, aten.nll_loss_backward, aten.nll_loss2d_backward):
            drop_check(labels)  # The forward has checked these labels, and a comparison cannot fault.

    def _scaled(self, scatter: Any, dim: int, sizes: list[Any]) -> tuple[fx.Node, fx.Node]:
        """Returns the product that scales a scatter of a constant, or else the scatter, and its value at each label."""
        (product, *others), (labels, number) = scatter.users, scatter.args[2:]
        factor: Any = product.args[1] if product.target is aten.mul.Tensor and product.args[0] is scatter else None
        if (
            others
            or not is_tensor(factor)
            or dtype_of(product) != dtype_of(scatter)
            or not has_same_shape(product, scatter)
        ):
            return scatter, self._constant(scatter, number)
        if not _has_one_column(factor, dim):  # It holds the weights of the classes.
            factor = self._call(product, aten.expand.default, factor, sizes)
            factor = self._call(product, aten.gather.default, factor, dim, labels)
        return product, self._call(product, aten.mul.Tensor, factor, number)

    def _constant(self, like: fx.Node, number: float) -> fx.Node:
        return self._call(like, aten.full.default, [], number, dtype=dtype_of(like), device=like.meta["val"].device)

    def _row_sums(self, node: Any, dim: int) -> fx.Node | None:
        """Returns the sums of ``node`` along ``dim``, if they follow from tensors that are much smaller than it."""
        op, example = node.target, node.meta["val"]
        if compute_dtype(example.dtype) is not self._dtype:
            return None
        if node in self._one_hots and self._one_hots[node][0] == dim:
            return self._for_each_row(node.args[1], self._one_hots[node][1], dim)
        if op is aten.expand.default and _is_constant_along(node.args[0], dim):
            each = self._for_each_row(node.args[0], node.args[1], dim)
            return self._last(aten.mul.Tensor, each, node.args[1][dim])
        if statically_known_true(example.numel() == example.shape[dim]):  # It holds the weights of the classes.
            return self._last(aten.sum.dim_IntList, node, [dim], True, dtype=self._dtype)
        if op in (CAST, aten.clone.default, aten.alias.default):
            return self._row_sums(node.args[0], dim)
        if (op in RESHAPES or op is PERMUTE) and (before := dim_before(node, dim)):
            return self._viewed_like(node, dim, self._row_sums(node.args[0], before))
        if op in _SCALINGS and is_tensor(node.args[0]) and not any(map(is_tensor, node.args[1:])):
            sums = self._row_sums(node.args[0], dim)
            return sums and self._last(op, sums, *node.args[1:])
        if node.kwargs or not all(map(is_tensor, node.args)):
            return None
        if op is aten.add.Tensor and all(has_same_shape(each, node) for each in node.args):
            terms = [self._row_sums(each, dim) for each in node.args]
            return self._last(op, *terms) if all(terms) else None
        if op is aten.mul.Tensor:
            varying, factor = sorted(node.args, key=lambda each: _is_constant_along(each, dim))
            is_scaled = _is_constant_along(factor, dim) and not _has_one_column(varying, dim)
            if is_scaled and (sums := self._row_sums(varying, dim)):
                return self._last(op, sums, self._without_columns(factor, dim))
        return None

    def _for_each_row(self, value: fx.Node, sizes: list[Any], dim: int) -> fx.Node:
        """Broadcasts ``value`` to one number for each row of a tensor that has ``sizes``."""
        return self._last(aten.expand.default, self._last(CAST, value, self._dtype), _with_one_at(sizes, dim))

    def _without_columns(self, node: Any, dim: int) -> fx.Node:
        """Returns a factor that is constant along ``dim`` with a size of one there."""
        return self._for_each_row(node.args[0], node.args[1], dim) if node.target is aten.expand.default else node

    def _viewed_like(self, view: Any, dim: int, sums: fx.Node | None) -> fx.Node | None:
        """Applies ``view`` to the ``sums`` of its operand, if there is one for each row."""
        whole = view.meta["val"]
        if not sums or not statically_known_true(sums.meta["val"].numel() * whole.shape[dim] == whole.numel()):
            return None
        if view.target in TO_SIZES:
            dense = self._last(aten.clone.default, sums, memory_format=torch.contiguous_format)
            return self._last(aten.view.default, dense, _with_one_at(view.args[1], dim))
        return self._last(view.target, sums, *view.args[1:])

    def _last(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call just before the sum that it helps to replace."""
        return self._call(self._gradient.total, op, *args, **kwargs)

    def _call(self, before: fx.Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        self._spare.append(call_in_same_pass(before, op, *args, **kwargs))
        return self._spare[-1]


def _builds_gradient(node: fx.Node) -> bool:
    """Whether ``node`` is one of the ops with which autograd makes the gradient of the log-probabilities."""
    packets = (aten.scatter, aten.scatter_add, aten.slice_scatter, aten._unsafe_view)
    return is_pointwise(node) or is_view(node) or packet_of(node) in packets


def _has_one_for_each_row(operand: Any, like: fx.Node, dim: int) -> bool:
    if not is_tensor(operand):
        return False
    shape, wanted = operand.meta["val"].shape, _with_one_at(list(like.meta["val"].shape), dim)
    return len(shape) == len(wanted) and all(statically_known_true(a == b) for a, b in zip(shape, wanted))


def _is_constant_along(node: Any, dim: int) -> bool:
    return _has_one_column(node.args[0] if node.target is aten.expand.default else node, dim)


def _has_one_column(node: fx.Node, dim: int) -> bool:
    return node.meta["val"].dim() < -dim or statically_known_true(node.meta["val"].shape[dim] == 1)


def _with_one_at(sizes: list[Any], dim: int) -> list[Any]:
    return [1 if number == dim + len(sizes) else size for number, size in enumerate(sizes)]
