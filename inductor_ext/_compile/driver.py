"""Runs stock's ``compile_fx`` with our passes, which hold for that one compile."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V

from inductor_ext._compile.decompositions import DecompositionTable
from inductor_ext._compile.fusion import Fusion
from inductor_ext._compile.passes import corrects_stock, graph_passes, intercepting
from inductor_ext._compile.sources import Sources, prepare
from inductor_ext._core.blame import listing_suspects
from inductor_ext._core.compat.cpp_faults import CPP_MENDS
from inductor_ext._core.compat.cpu_tensors import FREEZING, SPLITS
from inductor_ext._core.compat.inlining import INLINING
from inductor_ext._core.compat.ir_faults import IR_MENDS
from inductor_ext._core.compat.repro_scripts import REPRO_SCRIPTS, REPRODUCED_COMPILE
from inductor_ext._core.compat.triton_faults import TRITON_MENDS
from inductor_ext._core.decisions import tracing_decisions
from inductor_ext._core.errors import naming_untested_torch
from inductor_ext._core.settings import OPTION_PREFIX, Settings
from inductor_ext.codegen.vulkan.scheduling import parts_of_a_row
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.corrections import donation


def read_options(mode: str | None, options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Splits ``options`` into our settings and Inductor's. Stock checks the latter."""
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
    """Compiles a graph from Dynamo or from export, with our passes and our decompositions."""
    with config.patch(dict(config_patches)):
        passes = graph_passes(settings, prepare(graph, settings))
        decompositions = DecompositionTable(settings)
        traced = _for_this_graph(settings, example_inputs, config.cpp_wrapper or config.fx_wrapper)
    is_for_vulkan = traced.target == "vulkan"
    with traced.in_force(), intercepting(settings), tracing_decisions(), FREEZING.applied(is_for_vulkan or None):
        return compile_fx(graph, example_inputs, inner_compile, {**config_patches, **passes}, decompositions)


def compile_graph(settings: Settings, /, *args: Any, **kwargs: Any) -> Any:
    """Compiles a forward or a backward graph. A backward may be compiled long after the backend has returned."""
    # Newer torch versions refuse to call ATen for an op in the table of decompositions. Our table holds ops that it may
    # leave as they are, so lowering gets stock's table.
    kwargs.pop("get_decomp_fn", None)
    lowered = _for_this_graph(settings, args[1], any(map(kwargs.get, ("is_backward", "cpp_wrapper", "fx_wrapper"))))
    mends = corrects_stock(settings)
    mends_training = mends and not kwargs.get("is_inference")
    with (
        naming_untested_torch(),
        listing_suspects(args[0].graph),
        donation.mended(args[0].graph, kwargs.get("is_backward", False)) if mends_training else nullcontext(),
        lowered.in_force(),
        SPLITS.applied(parts_of_a_row if lowered.target == "vulkan" else None),
        tracing_decisions(),
        REPRO_SCRIPTS.applied(f"import {__name__}\n{__name__}.reproduce({settings.as_options()!r})"),
        INLINING.applied(mends or None),
        IR_MENDS.applied(mends or None),
        CPP_MENDS.applied(mends or None),
        TRITON_MENDS.applied(mends or None),
        V.set_choices_handler(Fusion(V.choices)),  # type: ignore[arg-type]
    ):
        return compile_fx_inner(*args, **kwargs)


def _for_this_graph(settings: Settings, inputs: Sequence[Any], rules_out_shaders: bool) -> Settings:
    """Gives up the Vulkan target for a graph in which no node can be a shader, so that its routes suit stock's kernels.

    The scheduler's pass still has the user's settings, and logs the reason for each node.
    """
    has_gpu_tensors = any(each.device.type != "cpu" for each in inputs if isinstance(each, torch.Tensor))
    gives_up = settings.target == "vulkan" and (rules_out_shaders or has_gpu_tensors)
    return replace(settings, target="auto") if gives_up else settings


def reproduce(options: Mapping[str, Any]) -> None:
    """Makes the reproduction script that calls it compile its graph as we did, with these ``ext.`` options."""
    settings = Settings.read(options, FAMILIES)

    def compile_with_our_passes(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with config.patch(graph_passes(settings, Sources())):
            return compile_graph(settings, *args, **kwargs)

    REPRODUCED_COMPILE.put((torch._inductor.compile_fx, "compile_fx_inner"), compile_with_our_passes)
