"""Makes torch's reproduction scripts work for our compiles. ``TORCH_TRACE`` saves one for each graph."""

from collections.abc import Callable
from typing import Any

from inductor_ext._core.compat.patches import Patch, PatchSet

_UNTIL = "a backend can add lines to a reproduction script, and name the function that compiles its graph"

# Its state is the Python text that a script has to run before it compiles its graph.
REPRO_SCRIPTS: PatchSet[str] = PatchSet("reproduction scripts")
REPRODUCED_COMPILE = Patch(
    "reproduced_compile",
    avoids="A reproduction script calls stock's compile_fx_inner, which would run none of our passes.",
    until=_UNTIL,
)


@REPRO_SCRIPTS.wraps("torch._dynamo.repro.after_aot.generate_compiler_repro_string", until=_UNTIL)
def script_that_imports_us(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Adds our lines to the script, whose graph would otherwise call our ops without having imported them."""
    return f"{stock(*args, **kwargs)}\n{REPRO_SCRIPTS.state}\n"
