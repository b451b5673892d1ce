"""The FLOP counter."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from inductor_ext._core.compat.single_objects import COUNTED_CONTROL_FLOW
from inductor_ext._flops import ops
from inductor_ext._flops.formulas import CONVOLUTIONS, FORMULAS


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
        self._uncounted: collections.Counter[str] = collections.Counter()
        for name in filter(ops.overloads, FORMULAS):
            packet = ops.overloads(name)[0].overloadpacket
            if packet not in (custom_mapping or {}) and (name in CONVOLUTIONS or packet not in self.flop_registry):
                self.flop_registry[packet] = functools.partial(_flops, name)

    def get_uncounted(self) -> dict[str, int]:
        """Returns the ops that computed something which is in no total, each with its number of calls."""
        return dict(self._uncounted.most_common())

    def get_table(self, depth: int | None = None) -> str:
        listed = ", ".join(f"{name} ({calls})" for name, calls in self.get_uncounted().items())
        return super().get_table(depth) + (f"\nUncounted ops (calls): {listed}" if listed else "")

    def __enter__(self) -> "FlopCounter":
        self._uncounted.clear()
        super().__enter__()
        COUNTED_CONTROL_FLOW.put((self.mode, "_handle_higher_order_ops"), self._run_control_flow)
        return self

    def _run_control_flow(self, stock: Any, op: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs a higher-order op that torch's counter would reject, and lists it as uncounted."""
        if (result := stock(op, types, args, kwargs)) is not NotImplemented:
            return result
        self._uncounted[op.name()] += 1
        return op(*args, **kwargs)

    def _count_flops(self, func_packet: Any, out: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        formula = self.flop_registry.get(func_packet)
        flops = formula(*args, **kwargs, out_val=out) if formula else None
        if flops is not None:
            for module in set(self.mod_tracker.parents):
                self.flop_counts[module][func_packet] += flops
        elif not hasattr(func_packet, "_qualified_op_name"):  # Only a Triton kernel lacks this attribute.
            self._uncounted[func_packet.__name__] += 1
        elif ops.computes(func_packet._qualified_op_name):
            self._uncounted[str(func_packet)] += 1
        return out


def _flops(name: str, /, *args: Any, out_val: Any, **kwargs: Any) -> int | None:
    if any(isinstance(each, torch.Tensor) and each.is_nested for each in args):
        return None
    cost = FORMULAS[name](tree_map_only(torch.Tensor, lambda tensor: tensor.shape, ops.by_name(name, args, kwargs)))
    return cost.flops if cost else None
