"""``generated_code``: the kernels that a function compiles to, as text that a test can keep."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.exc import BackendCompilerFailed

from inductor_ext._compile.driver import compile_graph, compile_whole, read_options
from inductor_ext._core.compat import reference_machine
from inductor_ext._core.nodes import graph_modules
from inductor_ext._core.settings import Settings
from inductor_ext._measure.caches import without_graph_caches
from inductor_ext._reports.stable_text import Module, stable_text
from inductor_ext._reports.subject import Subject, keyword_inputs

_OPTIONS_OF_TARGET: dict[str, dict[str, Any]] = {
    "triton": {"ext.target": "auto", "cpu_backend": "triton"},
    "cpp": {"ext.target": "auto", "cpu_backend": "cpp"},
    "sycl": {"ext.target": "sycl", "cpu_backend": "cpp"},
    "vulkan": {"ext.target": "vulkan", "cpu_backend": "cpp"},
}
# These defaults keep the environment variables out of the text.
_DEFAULTS = {"ext.disable": "", "ext.asserts": "trap", "ext.check": "off", "ext.device": ""}
# With these options Inductor runs kernels while it compiles, or writes something other than a Python module.
_MUST_BE_OFF = (
    *("max_autotune", "max_autotune_gemm", "benchmark_fusion", "benchmark_combo_kernel", "shape_padding"),
    *("triton.autotune_at_compile_time", "cpp_wrapper", "fx_wrapper", "freezing"),
)


def generated_code(
    fn: Callable[..., Any],
    *args: Any,
    target: Literal["triton", "cpp", "sycl", "vulkan"] = "triton",
    backward: bool = False,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **inputs: Any,
) -> str:
    """Returns the kernels that ``fn(*args, **inputs, **kwargs)`` compiles to, and the code that calls them.

    The text is the same in every run and on every machine, because it is generated for a fixed one: an H100 for
    ``"triton"``, and eight threads with AVX-512 otherwise. No kernel is built or run, so no GPU or compiler is needed.
    The function itself runs in eager. An input whose name this function uses goes into ``kwargs``.
    Tensors, modules and compiled functions are left as they were.
    """
    settings, patches = read_options(None, _all_options(target, options or {}))
    modules_of_graph: dict[fx.GraphModule, list[Module]] = {}

    def backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Generates the code of a graph, and lets the function go on to its next graph in eager."""
        modules = _generate(graph, example_inputs, settings, patches, target == "triton", backward)

        def run(*args: Any) -> Any:
            modules_of_graph[graph] = modules  # Dynamo may throw a graph away and trace again, so only a run counts.
            return graph.forward(*args)

        return run

    with Subject(fn, args, backward, keyword_inputs(inputs, kwargs)) as subject:
        if target != "triton" and (gpus := subject.state.gpus):
            raise ValueError(f"target={target!r} generates code for CPU tensors, but the function uses {gpus[0]}")
        with subject.compiled(backend, dynamic) as compiled, subject.grad_mode():
            try:
                compiled(*subject.args, **subject.kwargs)
            except BackendCompilerFailed as error:
                raise error.inner_exception from None
    return stable_text([module for modules in modules_of_graph.values() for module in modules])


def _generate(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    settings: Settings,
    patches: Mapping[str, Any],
    is_for_gpu: bool,
    backward: bool,
) -> list[Module]:
    modules: list[Module] = []

    def generate_half(half: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        with reference_machine.on_its_gpu(half, inputs) if is_for_gpu else contextlib.nullcontext():
            compiled = compile_graph(settings, half, inputs, **kwargs)
        modules.extend(Module("backward" if kwargs.get("is_backward") else "forward", source) for source in sources)
        sources.clear()
        return compiled

    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=backward),
        without_graph_caches(),
        reference_machine.generating() as sources,
    ):
        compile_whole(settings, _without_source_lines(graph), inputs, generate_half, patches)
    # With symbolic sizes, AOTAutograd compiles the backward at once even if nobody asks for it.
    return [module for module in modules if backward or module.title == "forward"]


def _all_options(target: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if target not in _OPTIONS_OF_TARGET:
        raise ValueError(f"target must be one of {', '.join(_OPTIONS_OF_TARGET)}, not {target!r}")
    for name in _MUST_BE_OFF:
        if given.get(name):
            raise ValueError(f"generated_code builds and runs no kernel, so it cannot follow the option {name!r}")
    for name, value in _OPTIONS_OF_TARGET[target].items():
        if given.get(name, value) != value:
            raise ValueError(f"options[{name!r}] is {given[name]!r}, which contradicts target={target!r}")
    # CUDA graphs would need a GPU. They replay the same kernels.
    return {
        **_DEFAULTS,
        **given,
        **_OPTIONS_OF_TARGET[target],
        **dict.fromkeys([*_MUST_BE_OFF, "triton.cudagraphs"], False),
    }


def _without_source_lines(root: fx.GraphModule) -> fx.GraphModule:
    """Drops the stack traces, from which the message of an assert would get a path and a line number."""
    for module in graph_modules(root):
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    return root
