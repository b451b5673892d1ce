"""Compiles one op of ours with symbolic sizes, through the backend's own lowerings but without Dynamo.

Without Dynamo, the kernels have no recompile limit, outlive ``torch.compiler.reset()``, and check no guards at a call.
"""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from inductor_ext._compile.driver import compile_graph
from inductor_ext._compile.passes import graph_passes
from inductor_ext._compile.sources import Sources
from inductor_ext._core.settings import Settings
from inductor_ext._eager.calls import Call

# A compiled graph takes one list with the symbolic sizes and then the operands, and empties that list.
Compiled = Callable[[list[Any]], Sequence[torch.Tensor]]

# We compile on another thread, because inside a kernel the dispatcher's state is not fit for tracing. That thread never
# ends, since torch 2.11 may keep a pointer into the first thread that traces.
_compiler = ThreadPoolExecutor(1, "inductor_ext")


class _Variant(NamedTuple):
    compiled: Compiled
    serves: Callable[[Sequence[int]], bool]


class Graphs:
    def __init__(self, settings: Settings, options: Mapping[str, Any]) -> None:
        self._settings = settings
        self._options = options
        self._variants: dict[Hashable, list[_Variant]] = collections.defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self._variants.values()))

    def lookup(self, call: Call, device: torch.device) -> tuple[Compiled, list[int]]:
        """Returns the graph for ``call``, and the values of its symbolic sizes. A size of one is a constant."""
        sizes = [*call.operands[0].shape, *call.sizes]
        symbolic = [size for size in sizes if size != 1]
        types, ones = tuple(each.dtype for each in call.operands), tuple(size == 1 for size in sizes)
        with compile_lock:
            variants = self._variants[call.op, device, types, call.layout, call.constants, call.size_class, ones]
            if not (variant := next((each for each in variants if each.serves(symbolic)), None)):
                variants.append(variant := _compiler.submit(self._compile, call, device).result())
        return variant.compiled, symbolic

    def _compile(self, call: Call, device: torch.device) -> _Variant:
        shapes = ShapeEnv()
        mode, rank = FakeTensorMode(shape_env=shapes), len(call.operands[0].shape)
        sizes = [_symbol(shapes, *each) for each in enumerate([*call.operands[0].shape, *call.sizes])]
        symbols = [size for size in sizes if isinstance(size, torch.SymInt)]
        with mode:
            operands = [
                torch.empty(sizes[:rank], dtype=each.dtype, device=device, memory_format=call.layout)
                for each in call.operands
            ]

        def forward(*inputs: Any) -> Sequence[torch.Tensor]:
            result = call.op(*inputs[len(symbols) :], *[sizes[rank:]] * bool(call.sizes), *call.constants)
            return result if isinstance(result, tuple) else (result,)

        inputs = [*symbols, *operands]
        graph = make_fx(forward, tracing_mode="symbolic")(*inputs)
        # Autotuning would sync, and could pick another order of summation in each process.
        patches = {"triton.cudagraphs": False, "triton.autotune_pointwise": False, "deterministic": True}
        # In torch 2.11 the graph cache cannot pickle this graph into a key. The kernels still come from their own
        # cache.
        patches |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
        with (
            config.patch({**patches, **self._options}),
            config.patch(graph_passes(self._settings, Sources())),
            tracing(TracingContext(mode)),
            V.set_fake_mode(mode),
        ):
            compiled = compile_graph(self._settings, graph, inputs, is_inference=True)
        guards = shapes.produce_guards_expression(symbols) or "True"
        return _Variant(compiled, lambda values: shapes.evaluate_guards_expression(guards, values))


def _symbol(shapes: ShapeEnv, position: int, size: int) -> Any:
    if size == 1:
        return size
    source = LocalSource(f"size{position}")
    return shapes.create_symintnode(shapes.create_symbol(size, source, DimDynamic.DYNAMIC), hint=size, source=source)
