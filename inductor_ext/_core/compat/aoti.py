"""Lets AOTInductor compile with our passes and decompositions."""

from collections.abc import Callable
from typing import Any

from inductor_ext._core.compat.patches import PatchSet

# Its state is the function that takes the place of stock's ``compile_fx``.
OUR_COMPILE: PatchSet[Callable[..., Any]] = PatchSet("AOTInductor compile")


@OUR_COMPILE.wraps("torch._inductor.compile_fx.compile_fx", until="compile_fx_aot takes a table of decompositions")
def compile_with_our_decompositions(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps ``compile_fx_aot`` from using stock's decompositions, with which our ops would never appear."""
    ours = OUR_COMPILE.state
    with OUR_COMPILE.applied(None):  # Stock's function calls itself.
        return ours(*args, **kwargs)
