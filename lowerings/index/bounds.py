"""Bounds the elements of an integer tensor from the ops that compute it, so that a valid index needs no check."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._core.nodes import packet_of
from inductor_ext.lowerings.common.provenance import CAST

aten, prims = torch.ops.aten, torch.ops.prims

# Each element of the result of these ops is an element of their first operand.
_SELECTIONS = (
    *(aten.alias, aten.clone, aten.expand, aten.permute, aten.reshape, aten.squeeze, aten.unsqueeze, aten._unsafe_view),
    *(aten.select, aten.slice, aten.split, aten.split_with_sizes, aten.repeat, aten.index, aten.gather),
    *(prims.rev, prims.device_put),
)
_SYMBOLS = (int, torch.SymInt)


class Bounds(NamedTuple):
    """Both ends are included. Each is an integer, which may be symbolic."""

    low: Any
    high: Any

    def lie_within(self, other: "Bounds") -> bool:
        return statically_known_true(self.low >= other.low) and statically_known_true(self.high <= other.high)


class Prover:
    """Remembers the bounds of each node, so that the nodes of a graph are visited once."""

    def __init__(self) -> None:
        self._known: dict[fx.Node, Bounds | None] = {}

    def __call__(self, operand: Any) -> Bounds | None:
        value = operand.meta.get("val") if isinstance(operand, fx.Node) else operand
        if isinstance(value, _SYMBOLS):
            return Bounds(value, value)
        if not isinstance(value, Tensor) or value.dtype not in (torch.bool, torch.int32, torch.int64):
            return None
        if operand not in self._known:
            self._known[operand] = Bounds(0, 1) if value.dtype == torch.bool else self._of_node(operand)
        return self._known[operand]

    def _of_node(self, node: Any) -> Bounds | None:
        op, args = packet_of(node), node.args
        if op in _SELECTIONS or node.target in (aten.view.default, CAST):
            return self(args[0])
        if node.target is operator.getitem:
            return self(args[0].args[0]) if packet_of(args[0]) in _SELECTIONS else _of_second_result(*args)
        if op in (aten.cat, aten.where):
            return _hull(map(self, args[0] if op is aten.cat else args[1:]))
        if op in (aten.full, aten.scalar_tensor):
            return self(args[-1])
        if op is aten.remainder:
            return Bounds(0, divisor.high - 1) if (divisor := self(args[1])) and _is_positive(divisor.low) else None
        if op in (aten.clamp_min, aten.clamp_max, aten.maximum, aten.minimum):
            limits = torch.iinfo(node.meta["val"].dtype)
            pick = torch.sym_max if op in (aten.clamp_min, aten.maximum) else torch.sym_min
            return Bounds(*map(pick, *(self(each) or Bounds(limits.min, limits.max) for each in args)))
        if arithmetic := _ARITHMETIC.get((op, *node.kwargs.items())):
            operands = list(map(self, args))
            return arithmetic(*operands) if all(operands) else None
        return self._of_source(node)

    def _of_source(self, node: Any) -> Bounds | None:
        op, args = packet_of(node), node.args
        if op is prims.iota:
            start, step = self(node.kwargs["start"]), node.kwargs["step"]
            if start and isinstance(step, int):
                last = start.low + step * (node.meta["val"].numel() - 1)
                return Bounds(start.low, last) if step > 0 else Bounds(last, start.low)
        if op in (aten.argmax, aten.argmin):
            x, dim = args[0].meta["val"], (*args, None)[1]
            return Bounds(0, (x.numel() if dim is None or not x.dim() else x.shape[dim]) - 1)
        if op is aten.randperm:
            return Bounds(0, node.meta["val"].numel() - 1)
        if op is aten.lift_fresh_copy and args[0].op == "get_attr":  # It is a list of numbers in the user's code.
            with unset_fake_temporarily():
                constant = operator.attrgetter(args[0].target)(node.graph.owning_module)
                return None if is_fake(constant) else _hull(Bounds(each, each) for each in constant.unique().tolist())
        return None


def _of_second_result(call: Any, position: int) -> Bounds | None:
    """Returns the bounds of the positions that a sort or a search for extremes gives beside its values."""
    place_of_dim = {aten.max.dim: 1, aten.min.dim: 1, aten.sort.default: 1, aten.sort.stable: 1, aten.topk.default: 2}
    if position != 1 or call.target not in place_of_dim:
        return None
    x, place = call.args[0].meta["val"], place_of_dim[call.target]
    dim = call.args[place] if len(call.args) > place else call.kwargs.get("dim", -1)
    return Bounds(0, x.shape[dim] - 1 if x.dim() else 0)


def _hull(parts: Iterable[Bounds | None]) -> Bounds | None:
    parts = list(parts)
    known = [part for part in parts if part]
    if not known or len(known) < len(parts):
        return None
    lows, highs = zip(*known)
    return Bounds(functools.reduce(torch.sym_min, lows), functools.reduce(torch.sym_max, highs))


def _is_positive(number: Any) -> bool:
    return statically_known_true(number > 0)


def _scaled(scale: Callable[[Any, Any], Any], x: Bounds, factor: Bounds) -> Bounds | None:
    is_one_number = statically_known_true(factor.low == factor.high) and _is_positive(factor.low)
    return Bounds(scale(x.low, factor.low), scale(x.high, factor.low)) if is_one_number else None


# Each key is an op with its keyword arguments.
_ARITHMETIC: dict[tuple[Any, ...], Callable[..., Bounds | None]] = {
    (aten.add,): lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    (aten.sub,): lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    (aten.mul,): functools.partial(_scaled, operator.mul),
    (aten.div, ("rounding_mode", "floor")): functools.partial(_scaled, operator.floordiv),
}
