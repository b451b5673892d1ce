"""What lowerings and launch planners know of the code generator, the device and sizes."""

import sympy
import torch
from torch._inductor import config
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from inductor_ext._settings import active_settings

WARP = 32
VECTOR_BYTES = 16
_H100_MULTIPROCESSORS = 132
_UNKNOWN_SIZE = 64


def generator(device: torch.device) -> str | None:
    """The name of the code generator in use for ``device``."""
    if active_settings.get().target == "sycl" and device.type in ("cpu", "xpu"):
        return "sycl"
    return getattr(config, f"{device.type}_backend", None)


def uses_triton(device: torch.device) -> bool:
    """Goes by the code generator, not the device: the tests run Triton on CPU tensors."""
    return generator(device) == "triton"


def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":
        return _H100_MULTIPROCESSORS  # the interpreter should run the kernels that a GPU gets
    return DeviceProperties.create(device).multi_processor_count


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
