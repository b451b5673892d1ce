"""The ``torch.compile`` entry point: stock's ``compile_fx`` with our passes, for one compile at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V

from inductor_ext._passes import DecompositionTable, graph_passes, prepare
from inductor_ext._settings import OPTION_PREFIX, Settings
from inductor_ext.codegen.fusion import Fusion
from inductor_ext.lowerings import FAMILIES


class Backend:
    __name__ = "inductor_ext"

    def __init__(self) -> None:
        self._used_cuda_graphs = False

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        settings, patches = read_options(mode, options or {})
        with config.patch(patches):
            self._used_cuda_graphs |= config.triton.cudagraphs
        return compile_whole(settings, graph, example_inputs, functools.partial(compile_graph, settings), patches)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


def read_options(mode: str | None, options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Our settings, and Inductor's as stock checks them."""
    settings = Settings.read(options, FAMILIES)
    stock_options = {name: value for name, value in options.items() if not name.startswith(OPTION_PREFIX)}
    return settings, torch._TorchCompileInductorWrapper(mode, stock_options, None).config


def compile_whole(
    settings: Settings,
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    inner_compile: Callable[..., Any],
    config_patches: Mapping[str, Any],
) -> Any:
    """Stock's ``compile_fx``, with our passes and decompositions."""
    with config.patch(dict(config_patches)):
        passes = graph_passes(settings)
        decompositions = DecompositionTable(settings)
    prepare(graph, settings)
    with settings.in_force():
        return compile_fx(graph, example_inputs, inner_compile, {**config_patches, **passes}, decompositions)


def compile_graph(settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    """Compiles a forward or backward graph, the latter possibly long after ``Backend`` has returned."""
    with settings.in_force(), V.set_choices_handler(Fusion(V.choices)):  # type: ignore[arg-type]
        return compile_fx_inner(*args, **kwargs)


backend = Backend()
