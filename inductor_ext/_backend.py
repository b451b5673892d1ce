"""The entry point that ``torch.compile`` calls.

It imports the compiler late, so that a torch version which lacks one of our hooks gives an error that says so.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._inductor import config

from inductor_ext._core.errors import naming_untested_torch
from inductor_ext._core.settings import Settings

with naming_untested_torch():
    from inductor_ext._core.compat import precompile
    from inductor_ext._core.decisions import log


class Backend(precompile.KeyedBackend):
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
        with naming_untested_torch():
            from inductor_ext._compile.driver import compile_graph, compile_whole

            settings, patches = self._configure(mode, options)
            settings = precompile.settings_in_key() or settings
            log.debug("compiling a graph, or loading it from a cache, with %s", settings)
            return compile_whole(settings, graph, example_inputs, functools.partial(compile_graph, settings), patches)

    def _configure(
        self, mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Settings, dict[str, Any]]:
        """Returns our settings and Inductor's, and notes whether ``reset`` will have CUDA graphs to free."""
        from inductor_ext._compile.driver import read_options

        settings, patches = read_options(mode, options or {})
        with config.patch(patches):
            self._used_cuda_graphs |= config.triton.cudagraphs
        return settings, patches

    def precompile_owner(self, mode: str | None = None, options: Mapping[str, Any] | None = None) -> precompile.Owner:
        with naming_untested_torch():
            from inductor_ext._compile.cache_key import precompile_key
            from inductor_ext._compile.passes import graph_passes
            from inductor_ext._compile.sources import Sources

            settings, patches = self._configure(mode, options)
            with config.patch(patches):
                return precompile.Owner(precompile_key(graph_passes(settings, Sources()).values(), patches), settings)

    def reset(self) -> None:
        """Frees our CUDA graphs. ``torch.compiler.reset()`` calls it."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()

    def __reduce__(self) -> str:
        """Makes a copied or unpickled backend the one global ``backend``.

        Dynamo reuses a graph only for an equal backend, so the copies of a compiled module would each compile again.
        They also have to share the record of CUDA graphs, since only one of them may have compiled.
        """
        return "backend"


backend = Backend()
with naming_untested_torch():
    precompile.install()
