"""The ``torch.compile`` entry point."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._inductor import config

from inductor_ext._errors import naming_untested_torch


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
        with naming_untested_torch():
            from inductor_ext._compile import compile_graph, compile_whole, read_options  # which need torch's internals

            settings, patches = read_options(mode, options or {})
            with config.patch(patches):
                self._used_cuda_graphs |= config.triton.cudagraphs
            return compile_whole(settings, graph, example_inputs, functools.partial(compile_graph, settings), patches)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = Backend()
