"""Makes Inductor write code for a fixed machine, whatever this one is, and keeps it from building that code.

The machine has an H100, eight CPU threads, AVX-512 and GCC. ``generated_code`` uses it, so that its text is the same
everywhere.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import config, cpu_vec_isa
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext._core.compat.patches import PatchSet
from inductor_ext._core.nodes import graph_modules

H100 = DeviceProperties(
    type="cuda",
    index=0,
    multi_processor_count=132,
    cc=90,
    major=9,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)
THREADS = 8

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_UNTIL = "Inductor can be given the machine to compile for, and can stop before it builds"

# Its state is the list that receives the source of each generated module.
_MACHINE: PatchSet[list[str]] = PatchSet("reference machine")
# Its state maps the id of each fake tensor that stands for a constant to that constant.
_ITS_GPU: PatchSet[dict[int, Tensor]] = PatchSet("reference GPU")


class _Avx512(cpu_vec_isa.VecAVX512):
    """Stock's class builds and runs a program to find out whether this CPU has the instructions."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


@contextlib.contextmanager
def generating() -> Iterator[list[str]]:
    """Collects the source of each module that this thread generates. Such a module cannot be called."""
    sources: list[str] = []
    settings = {"cpp.threads": THREADS, "cpp.dynamic_threads": False, "cpp.simdlen": 512, "compile_threads": 1}
    with config.patch(settings), _MACHINE.applied(sources):
        yield sources


def is_in_use() -> bool:
    """Whether this thread generates code that will never run, and so needs no toolchain."""
    return _MACHINE.is_applied


@_MACHINE.wraps("torch._inductor.graph.GraphLowering._compile_to_module", until=_UNTIL)
def module_that_is_not_built(stock: Callable[..., Any], lowering: Any) -> Any:
    """Keeps the source of a module in place of loading it, which would build its kernels."""
    _MACHINE.state.append(lowering.codegen()[0].value)
    return types.SimpleNamespace(call=lambda arguments: None)


@_MACHINE.wraps("torch._inductor.cpu_vec_isa.valid_vec_isa_list", until=_UNTIL)
def reference_vectors(stock: Callable[..., Any]) -> list[cpu_vec_isa.VecISA]:
    """Keeps the width of this CPU's vectors out of the steps of C++ loops."""
    return [_Avx512()]


@_MACHINE.wraps("torch.backends.cpu.get_cpu_capability", until=_UNTIL)
def reference_instruction_set(stock: Callable[..., Any]) -> str:
    """Keeps this CPU's instruction set out of the choice between our kernels and the library's."""
    return "AVX512"


@_MACHINE.wraps("torch._inductor.cpp_builder.is_gcc", "torch._inductor.cpp_builder.is_msvc_cl", until=_UNTIL)
def reference_compiler(stock: Callable[..., Any]) -> bool:
    """Keeps Inductor from looking for a C++ compiler, whose kind decides some pragmas and declarations."""
    return stock.__name__ == "is_gcc"


@_MACHINE.wraps("torch._inductor.runtime.hints.DeviceProperties.create", until=_UNTIL)
def reference_gpu_properties(stock: Callable[..., Any], cls: type, device: torch.device) -> DeviceProperties:
    """Keeps Inductor and our launch planners from asking a real GPU for its size."""
    return stock(cls, device) if device.type == "cpu" else H100


# Torch 2.16 asks this only under max-autotune.
@_ITS_GPU.wraps("torch._inductor.utils.is_big_gpu", until=_UNTIL, is_needed=torch.__version__ < "2.16")
def gpu_counts_as_big(stock: Callable[..., Any], *device: Any, **named: Any) -> bool:
    """Keeps the H100's size out of the cache of this function, from which a later compile for a real GPU would read."""
    return True


@_ITS_GPU.wraps("torch.cuda.get_device_capability", until=_UNTIL)
def reference_gpu_generation(stock: Callable[..., Any], device: Any = None) -> tuple[int, int]:
    """Keeps Inductor's Triton generator from asking a real GPU which instructions it has."""
    return divmod(H100.cc, 10)


@_ITS_GPU.wraps("torch._inductor.compile_fx._check_triton_bf16_support", until=_UNTIL)
def bfloat16_counts_as_supported(stock: Callable[..., Any], lowering: Any) -> None:
    """Keeps Inductor from asking a real GPU whether it has bfloat16."""


@_ITS_GPU.wraps("torch._inductor.scheduler.has_triton", until=_UNTIL)
def triton_counts_as_usable(stock: Callable[..., Any]) -> bool:
    """Keeps the scheduler from rejecting a CUDA graph on a machine that could not run it."""
    return True


@_ITS_GPU.wraps("torch.utils._triton.triton_hash_with_backend", until=_UNTIL)
def no_hash_of_triton(stock: Callable[..., Any]) -> str:
    """Keeps Inductor from loading a GPU driver for a cache key that it writes into each kernel's metadata."""
    return ""


class _GpuConstant(Tensor):
    """A tensor that holds its values on the CPU, but says that it is on the GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = _GPU


@_ITS_GPU.wraps(
    "torch._subclasses.FakeTensorMode.dispatch",
    *(f"torch._subclasses.FakeTensor.{method}" for method in ("__getitem__", "contiguous", "copy_")),
    until=_UNTIL,
)
def shapes_from_the_cpu(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Works out the results of an op on fake GPU tensors as if they were on the CPU.

    For a CUDA tensor, torch's shape functions ask cuDNN about layouts. The three methods select the tensor's device
    before they dispatch, which fails in a build of torch that has no CUDA.
    """
    leaves = tree_leaves((args, kwargs))
    if any(each is torch.ops.prim.device.default for each in leaves) or not any(map(_is_on_gpu, leaves)):
        return stock(*args, **kwargs)
    args, kwargs = tree_map_only(torch.device, lambda device: _CPU, (args, kwargs))
    with _moved(leaves, _GPU, _CPU):
        results = stock(*args, **kwargs)
    for result in tree_leaves(results):
        if isinstance(result, FakeTensor):
            result.fake_device = _GPU
    return results


@_ITS_GPU.wraps("torch._inductor.graph.GraphLowering.get_attr", until=_UNTIL)
def constant_with_its_values(stock: Callable[..., Any], lowering: Any, name: str, *rest: Any) -> Any:
    """Shows the lowering the values of a constant, which the fake tensor that stands for it on the GPU lacks."""
    stand_in = getattr(lowering.module, name, None)
    if id(stand_in) not in _ITS_GPU.state:
        return stock(lowering, name, *rest)
    with mock.patch.dict(vars(lowering.module), {name: _ITS_GPU.state[id(stand_in)]}):
        return stock(lowering, name, *rest)


@contextlib.contextmanager
def on_its_gpu(root: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[None]:
    """Makes a graph that was traced with CPU tensors look as if they were on the H100.

    Inductor tiles, splits and fuses differently for a CPU, even where it writes Triton for it.
    """
    modules = graph_modules(root)
    values = tree_leaves([inputs, [node.meta.get("val") for module in modules for node in module.graph.nodes]])
    constants: dict[int, Tensor] = {}
    for module in modules:
        for node in module.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _with_gpu_for_cpu)
            if node.op == "get_attr" and type(constant := getattr(module, node.target, None)) is Tensor:
                with unset_fake_temporarily():
                    stand_in = FakeTensor(V.fake_mode, constant.to("meta"), _GPU)
                    constants[id(stand_in)] = constant.cpu().as_subclass(_GpuConstant)
                setattr(module, node.target, stand_in)
        module.recompile()
    tensors = [each for each in values if isinstance(each, FakeTensor) and not _is_python_float(each)]
    with _moved(tensors, _CPU, _GPU), config.patch(cpu_backend="cpp"), _ITS_GPU.applied(constants):
        yield


@contextlib.contextmanager
def _moved(values: Sequence[Any], source: torch.device, destination: torch.device) -> Iterator[None]:
    """Moves the fake tensors among ``values`` in place, because copies would no longer share memory with each other."""
    tensors = [each for each in values if isinstance(each, FakeTensor) and each.fake_device == source]
    for tensor in tensors:
        tensor.fake_device = destination
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.fake_device = source


def _is_on_gpu(value: Any) -> bool:
    device = value.fake_device if isinstance(value, FakeTensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _with_gpu_for_cpu(argument: Any) -> Any:
    return _GPU if isinstance(argument, torch.device) and argument == _CPU else argument


def _is_python_float(tensor: Tensor) -> bool:
    """Dynamo passes a float that varies as a tensor with one double, which stays on the CPU beside GPU tensors."""
    return tensor.dim() == 0 and tensor.dtype == torch.float64
