"""What lowerings and launch planners know of the code generator, the device and sizes."""

import sympy
import torch
from torch._inductor import config
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from inductor_ext import _compat
from inductor_ext._settings import active_settings

WARP = 32
VECTOR_BYTES = 16
_H100 = DeviceProperties("cuda", 0, 132, cc=90, major=9, max_threads_per_block=1024, warp_size=WARP)
_UNKNOWN_SIZE = 64


def generator(device: torch.device) -> str | None:
    """The name of the code generator in use for ``device``."""
    if active_settings.get().target == "sycl" and device.type in ("cpu", "xpu"):
        return "sycl"
    return getattr(config, f"{device.type}_backend", None)


def uses_triton(device: torch.device) -> bool:
    """Goes by the code generator, not the device: the tests run Triton on CPU tensors."""
    return generator(device) == "triton"


def properties(device: torch.device) -> DeviceProperties:
    """Of a device that runs Triton. On a CPU that is the interpreter, which should run the kernels that a GPU gets."""
    return _H100 if device.type == "cpu" else DeviceProperties.create(device)


def multiprocessors(device: torch.device) -> int:
    return properties(device).multi_processor_count


def launched_warps(planned: int, device: torch.device) -> int:
    """Plans count in warps of ``WARP`` threads. Where warps are wider, as on AMD's CDNA, fewer hold those threads."""
    limits = properties(device)
    threads = min(planned * WARP, limits.max_threads_per_block or planned * WARP)
    return max(threads // (limits.warp_size or WARP), 1)


def has_matrix_units(device: torch.device) -> bool:
    """Whether ``tl.dot`` runs on matrix units. Triton uses none on NVIDIA's GPUs before sm_80."""
    return uses_triton(device) and (properties(device).type != "cuda" or properties(device).cc >= 80)


def has_device_asserts(device: torch.device) -> bool:
    """Whether ``tl.device_assert`` is built into kernels. Where it is not, it is dropped without a word."""
    return uses_triton(device) and (properties(device).type != "hip" or _compat.builds_asserts_on_rocm())


def hint(size: sympy.Expr | int) -> int:
    """A typical value of ``size``. It adds no guard, so it may only steer speed."""
    return V.graph.sizevars.optimization_hint(size, fallback=_UNKNOWN_SIZE)


def traced_hint(size: torch.SymInt | int) -> int:
    """The same, for a size or a stride of a tensor that is being traced."""
    return size if isinstance(size, int) else int(size.node.hint or _UNKNOWN_SIZE)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)
