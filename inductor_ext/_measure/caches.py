"""Keeps earlier compiles out of a report or a measurement."""

import contextlib
from collections.abc import Iterator

import torch._functorch.config
import torch._inductor.config


@contextlib.contextmanager
def without_graph_caches() -> Iterator[None]:
    """Turns the graph caches off, since a cached graph makes no decisions. Kernels still come from their caches."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield
