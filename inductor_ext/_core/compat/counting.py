"""Lets compiled functions and FlexAttention run under the FLOP counter."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

from inductor_ext._core.compat.patches import PatchSet


class PausableTracker(ModuleTracker):
    """Tells the counter which modules are running. While it is paused, it puts no hooks on their inputs.

    ``autograd.grad`` raises if it meets those hooks on a leaf tensor, and FlexAttention calls it on its score function.
    """

    is_paused = False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(self, "is_paused", True)

    def _fw_pre_hook(self, *args: Any) -> None:
        if not self.is_paused:
            super()._fw_pre_hook(*args)

    def _fw_post_hook(self, *args: Any) -> None:
        if not self.is_paused:
            super()._fw_post_hook(*args)


_COUNTING: PatchSet[PausableTracker] = PatchSet("FLOP counter")


def running_in_eager(mode: TorchDispatchMode, tracker: PausableTracker) -> contextlib.ExitStack:
    """Runs compiled functions in eager until the result is closed, so that ``mode``, which is active, sees their ops.

    Dynamo would skip them by itself on meeting the mode. But it would then raise for ``fullgraph=True``, and torch 2.11
    would never compile them again.
    """
    # Dynamo traces FlexAttention's score function only under a mode that ignores the internals of compiled code. Torch
    # reads that property when a mode is entered, so the mode is left and entered again.
    mode.__exit__(None, None, None)
    mode.ignore_compile_internals = lambda: True  # type: ignore[method-assign]
    mode.__enter__()
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(_COUNTING.applied(tracker))
        return undo.pop_all()


@_COUNTING.wraps(
    "torch.nn.attention.flex_attention.setup_compilation_env", until="FlexAttention runs under a dispatch mode"
)
@contextlib.contextmanager
def flex_attention_with_dynamo(stock: Callable[..., Any]) -> Iterator[Any]:
    """Lets eager FlexAttention use Dynamo. Without it, the tensors that a score function captures get no gradients."""
    with _COUNTING.state.paused(), torch.compiler.set_stance("default"), stock() as backend:
        yield backend
