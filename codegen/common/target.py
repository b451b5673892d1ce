"""Describes what a code generator can do on a device. Lowerings ask a ``Target``, and never compare names."""

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.hints import DeviceProperties

from inductor_ext._core.compat import versions
from inductor_ext._core.compat.reference_machine import H100
from inductor_ext._core.settings import active_settings

WARP = 32  # Launch plans count their threads in warps of this size.
VECTOR_BYTES = 16  # This is the widest load or store of one GPU thread.
SECTOR_BYTES = 32  # A GPU moves memory in aligned pieces of this size.
HELD_ELEMENTS = 32  # A work-item on a GPU keeps up to this many elements of a row in its registers.
SUB_GROUP = 16  # This is the one size of SYCL sub-group that Intel's CPU device and all of its GPUs have.


class Target:
    """The base class stands for a generator that we know nothing about, such as Halide. It gets plain Inductor IR."""

    # Whether it can run a tile kernel, which is Triton that we write ourselves.
    has_tile_kernels = False
    # Whether it can check the condition of an assert inside another kernel.
    has_fused_checks = False
    # Whether such a check adds up its failures, and so also takes floats that are zero, or NaN for a failure.
    sums_failures = False
    # Whether we write its kernels with our own generator, in place of the device's stock generator.
    uses_our_generator = False
    # Whether it computes matrix products and dense convolutions itself, because no library can reach its memory.
    has_tiled_products = False
    # Whether a thread computes a vector of neighbouring outputs, which share the loads of an unrolled filter.
    computes_in_vectors = False
    # Whether its compiler may compute ``a * b + c`` with a single rounding.
    fuses_multiply_add = False
    # Whether it removes a cast to half precision that is followed by a cast back.
    cancels_half_casts = False
    # Whether an unrolled load with involved index arithmetic costs it little time to generate.
    unrolls_cheaply = False
    # Whether it is fastest when an inner loop runs along contiguous memory, as the vector units of a CPU need.
    prefers_contiguous_loops = True
    # Whether it writes explicit vector code. In that code, strided loads and masked half-precision loads are scalar
    # loops, and functions such as ``cos`` may round differently than they do in the scalar tail of a loop.
    has_explicit_vectors = False
    # Whether two kernels may round a function such as ``cos`` differently, because different generators write them.
    mixes_generators = False
    # Whether a kernel keeps a row between two passes only in private memory, and else computes the row again.
    recomputes_long_rows = False
    # Whether the work-items of a row can lie apart in their work-group, with those of other rows between them.
    can_interleave_rows = False
    # Whether a kernel's result can take the memory of a buffer that the kernel has just used.
    reuses_in_place = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_host(self) -> bool:
        """Whether Python can read a kernel's results without waiting for another device."""
        return self.device.type == "cpu"

    @property
    def has_device_asserts(self) -> bool:
        """Whether a kernel can stop the device with a message."""
        return False

    @property
    def has_matrix_units(self) -> bool:
        """Whether ``tl.dot`` in a tile kernel runs on matrix units."""
        return False

    @property
    def library_prefers_channels_last(self) -> bool:
        """Whether the vendor library transposes a half-precision convolution that does not have its channels last."""
        return False

    @property
    def vector_lanes(self) -> int:
        """How many float32 values one of its explicit vectors holds, or zero if it has none."""
        return 0

    @property
    def has_cpp_loops(self) -> bool:
        """Whether it can call our C++ loops. They need ATen's vector types, which come with explicit vectors."""
        return self.vector_lanes > 0

    @property
    def onednn_instruction_set(self) -> str | None:
        """The instruction set with which oneDNN competes against our kernels, or None if it does not."""
        return None

    def can_hold_row(self, length: sympy.Expr) -> bool:
        """Whether a kernel can keep a row of ``length`` elements from one pass over it to the next."""
        return True


class TritonTarget(Target):
    has_tile_kernels = has_fused_checks = sums_failures = fuses_multiply_add = unrolls_cheaply = True
    prefers_contiguous_loops = False

    @property
    def properties(self) -> DeviceProperties:
        """On a CPU, Triton is the interpreter or ``generated_code``. Both should get the kernels of an H100."""
        return H100 if self.is_host else DeviceProperties.create(self.device)

    @property
    def multiprocessors(self) -> int:
        return self.properties.multi_processor_count

    @property
    def has_device_asserts(self) -> bool:
        """On ROCm, some versions of torch and Triton drop ``tl.device_assert`` without a warning."""
        return self.properties.type != "hip" or versions.builds_asserts_on_rocm()

    @property
    def has_matrix_units(self) -> bool:
        """Triton uses no matrix units on NVIDIA's GPUs before sm_80."""
        return self.properties.type != "cuda" or self.properties.cc >= 80

    @property
    def library_prefers_channels_last(self) -> bool:
        return self.properties.type == "cuda" and self.has_matrix_units

    @property
    def shared_memory_bytes(self) -> int:
        """How much shared memory one program may use. Only NVIDIA's data-centre GPUs have more than 99 KiB."""
        if self.properties.type != "cuda":
            return 64 << 10
        return {80: 163, 90: 227, 100: 227, 103: 227}.get(self.properties.cc, 99) << 10

    @property
    def has_ptx(self) -> bool:
        """Whether a kernel may hold NVIDIA's assembly language, which the interpreter cannot run."""
        return self.device.type == self.properties.type == "cuda"

    def launched_warps(self, planned: int) -> int:
        """Converts a plan's warps to this device's. Wider warps, as on AMD's CDNA, hold the same threads in fewer."""
        threads = min(planned * WARP, self.properties.max_threads_per_block or planned * WARP)
        return max(threads // (self.properties.warp_size or WARP), 1)


class CppTarget(Target):
    has_fused_checks = cancels_half_casts = has_explicit_vectors = True

    @property
    def vector_lanes(self) -> int:
        """It is zero on a CPU whose vector instructions Inductor does not know."""
        return isa.nelements() if (isa := pick_vec_isa()) else 0

    @property
    def onednn_instruction_set(self) -> str | None:
        return torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None


class WorkGroupTarget(Target):
    """A dialect of our own generator, whose kernels share out the rows of a tensor among work-items."""

    has_fused_checks = uses_our_generator = recomputes_long_rows = True
    # These many work-items can share a row, from the fewest to the most.
    lane_counts: tuple[int, ...]
    lanes_of_a_held_row: int  # A row that is too long for fewer lanes to hold gets up to this many.

    @property
    def is_gpu(self) -> bool:
        return not self.is_host

    def can_hold_row(self, length: sympy.Expr, lanes: int | None = None) -> bool:
        """The lanes hold a row in private arrays, which are on the stack of a CPU and in the registers of a GPU."""
        most = (lanes or self.lanes_of_a_held_row) * HELD_ELEMENTS if self.is_gpu else 32768
        return bool(length.is_number and self.lane_counts[0] <= length <= most)


class SyclTarget(WorkGroupTarget):
    lane_counts = (SUB_GROUP, 256)
    lanes_of_a_held_row = SUB_GROUP


class VulkanTarget(WorkGroupTarget):
    """Its tensors are on the CPU, and its kernels run on a Vulkan device."""

    has_tiled_products = unrolls_cheaply = can_interleave_rows = computes_in_vectors = is_gpu = True
    mixes_generators = True
    cancels_half_casts = True  # The C++ generator does that, and it takes the nodes that have no shader.
    prefers_contiguous_loops = reuses_in_place = False
    lane_counts = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    lanes_of_a_held_row = 256


_BY_STOCK_GENERATOR: dict[str | None, type[Target]] = {"triton": TritonTarget, "cpp": CppTarget}


def target_of(place: torch.device | torch.Tensor | ir.IRNode) -> Target:
    """Returns the target that compiles for a device, or for a tensor or an IR node, under the active settings."""
    dtype: torch.dtype | None
    if isinstance(place, ir.IRNode):
        device, dtype = place.get_device_or_error(), place.get_dtype()
    else:
        device, dtype = (place, None) if isinstance(place, torch.device) else (place.device, place.dtype)
    chosen = active_settings.get().target
    if chosen == "sycl" and device.type in ("cpu", "xpu"):
        return SyclTarget(device)
    if chosen == "vulkan" and device.type == "cpu" and dtype not in (torch.bfloat16, torch.float64):
        return VulkanTarget(device)
    return _BY_STOCK_GENERATOR.get(getattr(config, f"{device.type}_backend", None), Target)(device)


def multiprocessors_of(x: ir.IRNode) -> int:
    """Returns the size of the GPU on which a tile kernel will read ``x``."""
    return TritonTarget(x.get_device_or_error()).multiprocessors
