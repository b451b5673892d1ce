"""Puts our kernels into the dispatcher, below autograd, and takes them out again."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._ops import OpOverload

from inductor_ext._core import decisions
from inductor_ext._core.compat.resizes import EAGER_RESIZES
from inductor_ext._core.decisions import FAMILY_IS_DISABLED, Choice
from inductor_ext._core.families import family_of
from inductor_ext._core.settings import Settings
from inductor_ext._core.switches import Hold, Switch
from inductor_ext._eager.calls import RESTATED, Call
from inductor_ext._eager.graphs import Compiled, Graphs
from inductor_ext.lowerings import FAMILIES

_REMEMBERED_SIGNATURES = 4096

Launch = Callable[[Sequence[Any]], Any]


class Router(Switch):
    """Keeps our kernels in the dispatcher for as long as at least one user holds it."""

    def __init__(self, dispatch_keys: Sequence[str], options: Mapping[str, Any]) -> None:
        super().__init__("eager_kernels", self._installed)
        self._dispatch_keys = dispatch_keys
        self._options = options
        self._graphs: dict[Settings, Graphs] = {}

    def graph_count(self) -> int:
        return sum(map(len, self._graphs.values()))

    def _installed(self) -> contextlib.ExitStack:
        """Puts our kernels in place, and returns a stack that takes them out again."""
        settings, undo = Settings.read({}, FAMILIES), contextlib.ExitStack()
        if not self._dispatch_keys:
            decisions.log.info("eager_kernels() changes nothing, since torch sees no GPU")
        graphs = self._graphs.setdefault(settings, Graphs(settings, self._options))
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        if self._dispatch_keys and "resize" not in settings.disabled:
            undo.enter_context(EAGER_RESIZES.applied_to_all_threads())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in self._dispatch_keys:
                for op in RESTATED:
                    kernel = _Kernel(op, torch.library.get_kernel(op, key), graphs, settings.disabled)
                    library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        return undo


class _Kernel:
    def __init__(self, op: OpOverload, aten_kernel: Any, graphs: Graphs, disabled: Sequence[str]) -> None:
        self._op = op
        self._aten_kernel = aten_kernel
        self._graphs = graphs
        self._disabled = disabled
        self._launches: dict[Hashable, Launch | None] = {}

    @torch.compiler.disable
    def __call__(self, keys: torch.DispatchKeySet, *args: Any) -> Any:
        if TracingContext.try_get():
            decisions.record(self._op, args[0], Choice.ATEN, "a compile is under way on this thread")
            return self._aten_kernel.call_boxed(keys, *args)
        signature = tuple(map(_signature, args))
        if (launch := self._launches.get(signature, False)) is False:
            if len(self._launches) >= _REMEMBERED_SIGNATURES:
                self._launches.clear()
            launch = self._launches[signature] = self._plan(args)
        return launch(args) if callable(launch) else self._aten_kernel.call_boxed(keys, *args)

    def _plan(self, args: Sequence[Any]) -> Launch | None:
        call = RESTATED[self._op](*args)
        if isinstance(call, Call) and family_of(call.op) not in self._disabled:
            return functools.partial(_launch, call, *self._graphs.lookup(call, args[0].device))
        decisions.record(self._op, args[0], Choice.ATEN, call if isinstance(call, str) else FAMILY_IS_DISABLED)
        return None


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(value) if isinstance(value, list) else value


def _launch(call: Call, compiled: Compiled, sizes: Sequence[int], args: Sequence[Any]) -> Any:
    operands = [args[each.position].contiguous(memory_format=call.layout).view(each.shape) for each in call.operands]
    results = [each.view(call.result_shape) for each in compiled([*sizes, *operands])]
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def gpu_router() -> Router:
    return Router([key for key in ("CUDA", "XPU") if getattr(torch, key.lower()).is_available()], {})


def eager_kernels() -> Hold:
    """From this call on, eager safe softmax and adaptive pooling on a GPU run our kernels, on every thread.

    So do the gradients of fixed pools and resizes for which ATen uses atomics or is wrong. That lasts until
    the result is closed, or its ``with`` block ends.
    """
    return Hold(gpu_router())
