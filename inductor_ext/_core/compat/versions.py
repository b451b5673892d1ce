"""Hides the differences between the supported torch versions.

Each part can go when the oldest version that needs it is no longer supported.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._C._dynamo import eval_frame
from torch._inductor import custom_graph_pass
from torch._inductor.runtime import triton_heuristics
from torch._inductor.scheduler import SchedulerNode
from torch.utils._triton import get_triton_version

# Newer versions tell passes of this class whether the graph is for inference.
GraphPass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass)
# Newer versions cache only under scheduler passes of this class.
SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


def run_pass(graph_pass: Callable[..., Any], graph: fx.Graph, **context: Any) -> None:
    """Runs a user's pass, and hands it the arguments that our own pass was given if it takes them."""
    graph_pass(graph, **(context if isinstance(graph_pass, GraphPass) else {}))


def custom_passes(configured: Any) -> tuple[Callable[..., Any], ...]:
    """Returns the passes in a ``*_custom_*_pass`` setting, which holds one or none, or a list in newer versions."""
    if configured is None:
        return ()
    return tuple(configured) if isinstance(configured, (list, tuple)) else (configured,)


def invalidate(entry: Any, dead_guards: Any) -> None:
    """Keeps an entry of Dynamo's cache from ever matching again."""
    if by_guards := getattr(eval_frame, "_invalidate_cache_entry", None):
        by_guards(entry.guard_manager, dead_guards)
    elif state := entry.guard_manager.extra_state:
        state.invalidate(entry, dead_guards)


def builds_asserts_on_rocm() -> bool:
    """Torch 2.11 never has Triton build device asserts for ROCm. Later versions do from Triton 3.7 on."""
    decides = getattr(triton_heuristics, "_should_enable_triton_debug_asserts", None)
    return bool(decides and decides({"is_hip": True}))


def spreads_first_axis_over_threads() -> bool:
    """Whether Triton prefers the first axis of a load among equally contiguous ones. From 3.7 on it takes the last."""
    return get_triton_version(fallback=(3, 7)) < (3, 7)


class SeesSchedule:
    """A mixin that shows a template kernel its scheduler node and its fused consumers before the kernel is written."""

    def scheduled(self, node: SchedulerNode, epilogue: Sequence[SchedulerNode]) -> None:
        raise NotImplementedError

    def codegen_template_override(self, scheduling: Any, node: Any, epilogue: Any, *rest: Any) -> None:
        """Torch 2.11 calls this hook. Returning None lets it go on as usual."""
        self.scheduled(node, epilogue)

    def codegen_template_body(self, *args: Any, **kwargs: Any) -> str:
        """Later versions call this hook, with the same leading arguments."""
        self.scheduled(*args[1:3])
        return super().codegen_template_body(*args, **kwargs)  # type: ignore[misc]
