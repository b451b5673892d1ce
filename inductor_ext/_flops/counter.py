"""The FLOP counter."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from inductor_ext._core.compat.counting import PausableTracker, running_in_eager
from inductor_ext._core.compat.single_objects import COUNTED_CONTROL_FLOW
from inductor_ext._flops import ops, products
from inductor_ext._flops.formulas import CONVOLUTIONS, FORMULAS, RESIZES

_FLEX_ATTENTION = {"flex_attention": products.attention, "flex_attention_backward": products.attention_backward}


class FlopCounter(FlopCounterMode):
    """A drop-in for ``FlopCounterMode`` that knows more ops, and lists those that it has no formula for.

    Our formulas go into this counter's own table. Those in ``custom_mapping`` come first.
    """

    def __init__(
        self,
        mods: torch.nn.Module | list[torch.nn.Module] | None = None,
        depth: int = 2,
        display: bool = True,
        custom_mapping: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__(mods, depth, display, custom_mapping)
        self.mod_tracker: PausableTracker = PausableTracker()
        self._custom_mapping = custom_mapping or {}
        self._uncounted: collections.Counter[str] = collections.Counter()
        for name in filter(ops.overloads, FORMULAS):
            packet = ops.overloads(name)[0].overloadpacket
            if packet not in self._custom_mapping and (name in CONVOLUTIONS or packet not in self.flop_registry):
                self.flop_registry[packet] = functools.partial(_flops, name)
                if name in RESIZES:  # In inference mode, torch takes an op apart unless its overload is listed too.
                    self.flop_registry.update(dict.fromkeys(ops.overloads(name), self.flop_registry[packet]))

    def get_uncounted(self) -> dict[str, int]:
        """Returns the ops that computed something which is in no total, each with its number of calls."""
        return dict(self._uncounted.most_common())

    def get_table(self, depth: int | None = None) -> str:
        listed = ", ".join(f"{name} ({calls})" for name, calls in self.get_uncounted().items())
        return super().get_table(depth) + (f"\nUncounted ops (calls): {listed}" if listed else "")

    @torch.compiler.disable  # This method calls ``set_stance``, which torch forbids inside compiled code.
    def __enter__(self) -> "FlopCounter":
        self._uncounted.clear()
        super().__enter__()
        self._in_eager = running_in_eager(cast(TorchDispatchMode, self.mode), self.mod_tracker)
        COUNTED_CONTROL_FLOW.put((self.mode, "_handle_higher_order_ops"), self._run_higher_order_op)
        return self

    @torch.compiler.disable
    def __exit__(self, *error: Any) -> Any:
        with self._in_eager:
            return super().__exit__(*error)

    def _run_higher_order_op(
        self, stock: Any, op: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs a higher-order op that torch's counter would reject. It is listed as uncounted if it has no formula."""
        # Torch 2.16 would count FlexAttention itself, with the hooks on modules that its backward cannot take.
        if op.name() not in _FLEX_ATTENTION and (result := stock(op, types, args, kwargs)) is not NotImplemented:
            return result
        with self.mod_tracker.paused():
            result = op(*args, **kwargs)
        if op in self._custom_mapping:
            self._add(op, self.flop_registry[op](*args, **kwargs, out_val=result))
        elif formula := _FLEX_ATTENTION.get(op.name()):
            self._add(op, formula({name: each.shape for name, each in zip(("query", "key", "value"), args)}).flops)
        else:
            self._uncounted[op.name()] += 1
        return result

    def _add(self, op: Any, flops: int) -> None:
        for module in set(self.mod_tracker.parents):
            self.flop_counts[module][op] += flops

    def _count_flops(self, func_packet: Any, out: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        formula = self.flop_registry.get(func_packet)
        flops = formula(*args, **kwargs, out_val=out) if formula else None
        if flops is not None:
            self._add(func_packet, flops)
        elif not hasattr(func_packet, "_qualified_op_name"):  # Only a Triton kernel lacks this attribute.
            self._uncounted[func_packet.__name__] += 1
        elif ops.computes(func_packet._qualified_op_name):
            self._uncounted[str(func_packet)] += 1
        return out


def _flops(name: str, /, *args: Any, out_val: Any, **kwargs: Any) -> int | None:
    if any(map(_is_nested, args)):
        if name not in products.FUSED_LAYERS:
            return None
        # Torch hands these layers a padded batch as a nested tensor, so each sequence counts with its own length.
        sequences = zip(*(each.unbind() if _is_nested(each) else itertools.repeat(each) for each in args))
        return sum(_flops(name, *each, out_val=None, **kwargs) or 0 for each in sequences)
    cost = FORMULAS[name](tree_map_only(torch.Tensor, lambda tensor: tensor.shape, ops.by_name(name, args, kwargs)))
    return cost.flops if cost else None


def _is_nested(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested
