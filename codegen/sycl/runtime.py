"""The classes that generated wrappers call. A graph's kernels are built together, when the first one is launched."""

import ctypes
import io
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_ext._core.errors import SyclError
from inductor_ext.codegen.sycl import binding, cache, cpu_builder, toolchain

# host.cpp repeats the two options for correct rounding, in the form that the driver takes with SPIR-V.
FLAGS = (
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fwrapv",
    "-foffload-fp32-prec-div",
    "-foffload-fp32-prec-sqrt",
    "-fno-sycl-id-queries-fit-in-int",
)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Queue:
    """Our own OpenCL queue for the CPU device, or torch's SYCL queue for an XPU."""

    address: int
    # Torch's CPU ops know nothing of our queue, so each launch is awaited. An XPU queue is torch's own, and in order.
    is_ours: bool

    def function(self, name: str) -> Callable[..., None]:
        """Returns the host library's function of that name for this kind of queue."""
        return getattr(toolchain.host(), f"{'opencl' if self.is_ours else 'sycl'}_{name}")


def current_queue(device: torch.device) -> Queue:
    if device.type == "cpu":
        return Queue(toolchain.cpu_queue(), is_ours=True)
    return Queue(torch.xpu.current_stream(device).sycl_queue, is_ours=False)


class Program:
    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._handles: dict[torch.device, dict[str, ctypes.c_void_p]] = {}
        self._lock = threading.Lock()

    def add(self, name: str, source: str, errors: Sequence[str] = ()) -> "Kernel":
        self._sources[name] = source
        return Kernel(self, name, errors)

    def handle(self, name: str, device: torch.device, queue: Queue) -> ctypes.c_void_p:
        """Returns a built kernel. All of torch's queues for a device share one context, and so can share one build."""
        with self._lock:
            if device not in self._handles:
                self._handles[device] = self._load(queue)
        return self._handles[device][name]

    def _load(self, queue: Queue) -> dict[str, ctypes.c_void_p]:
        handles = {name: ctypes.c_void_p() for name in self._sources}
        for image in _images('#include "prelude.hpp"\n' + "".join(self._sources.values()), queue):
            bundle = ctypes.c_void_p()
            queue.function("load")(queue.address, image, len(image), ctypes.byref(bundle))
            for name, handle in handles.items():
                queue.function("find")(bundle, f"__sycl_kernel_{name}".encode(), ctypes.byref(handle))
        if missing := [name for name, handle in handles.items() if not handle]:
            raise SyclError(f"The device cannot run {missing[0]}. It may lack float64, float16 or the sub-group size.")
        return handles


def _compiled(source: str, queue: Queue) -> list[bytes] | str:
    """Returns the images that ``source`` builds to, or the compiler's message if it rejects the source."""
    flags = [*FLAGS, f"-I{toolchain.FOLDER}"]
    if queue.is_ours:
        return cpu_builder.machine_code(source, flags)
    try:
        return binding.compiled(toolchain.host(), queue.address, source, flags, machine_code=False)
    except SyclError as error:
        return str(error)


def _images(source: str, queue: Queue) -> Iterator[bytes]:
    """Yields the built images: machine code for the CPU device, and SPIR-V for an XPU, whose driver caches the rest."""
    prelude = (toolchain.FOLDER / "prelude.hpp").read_text()
    device = b" ".join(binding.collected(queue.function("describe"), queue.address)).decode(errors="replace")
    # Processors of one name may differ in their instructions.
    form = (torch.backends.cpu.get_cpu_capability(), cpu_builder.FAULTY_PASS_OFF) if queue.is_ours else ("SPIR-V",)
    entry = cache.entry(source, prelude, *FLAGS, toolchain.version(), device, *form)

    def build() -> bytes:
        file = entry.with_suffix(".cpp")
        file.write_text(source)
        images = _compiled(source, queue)
        if isinstance(images, str):
            words = re.sub(r"rtc_\d+\.cpp", lambda match: str(file), images)
            raise SyclError(f"The SYCL compiler rejected the source in {file}:\n{words}")
        return b"".join(_LENGTH.pack(len(image)) + image for image in images)

    stream = io.BytesIO(cache.read_or_build(entry.with_suffix(".bin"), build))
    while header := stream.read(_LENGTH.size):
        yield stream.read(*_LENGTH.unpack(header))


class Kernel:
    """A callable kernel. If it can fail, its last pointer is a flag that receives the number of one of ``errors``."""

    def __init__(self, program: Program, name: str, errors: Sequence[str]) -> None:
        self._program = program
        self._name = name
        self._errors = errors
        self._lasting_flag: Tensor | None = None

    def __call__(self, *tensors: Tensor, sizes: Sequence[int] = (), items: Sequence[int], group: Sequence[int]) -> None:
        if 0 in items:
            return
        device = tensors[0].device
        queue = current_queue(device)
        flags = [self._flag(queue)] if self._errors else []
        pointers = [tensor.data_ptr() for tensor in (*tensors, *flags)]
        covered = [-(-count // step) * step for count, step in zip(items, group)]
        count = len(pointers) + len(sizes)
        words = (ctypes.c_int64 * (4 + count))(*covered, *group, *pointers, *sizes)
        handle = self._program.handle(self._name, device, queue)
        queue.function("launch")(queue.address, handle, words, len(pointers), count, queue.is_ours)
        if flags and (code := int(flags[0])):
            flags[0].zero_()
            raise RuntimeError(self._errors[code - 1])

    def _flag(self, queue: Queue) -> Tensor:
        """Returns the flag for errors.

        Nothing waits for an XPU, so there the flag is in pinned memory, and a later launch may find the failure.
        """
        if queue.is_ours:
            return torch.zeros((), dtype=torch.int32, device="cpu")
        if self._lasting_flag is None:
            self._lasting_flag = _pinned_flag()
        return self._lasting_flag


def _pinned_flag() -> Tensor:
    return torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
