"""Keeps the device's buffers for reuse, because creating one takes far longer than most shaders."""

import bisect
import enum
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from inductor_ext._core.errors import VulkanError
from inductor_ext.codegen.common.arithmetic import ceil_pow2
from inductor_ext.codegen.vulkan.device import Device

ALIGNMENT = 256  # A buffer's size is a multiple of this, so a shader may load the whole vector at the end of a tensor.
_IDLE_CALLS = 256  # A buffer is destroyed once this many calls of any graphs have not used it.


class Use(enum.Enum):
    """What a buffer is for. The values are wgpu's flags."""

    SHADERS = "STORAGE|COPY_SRC|COPY_DST"
    UPLOADS = "MAP_WRITE|COPY_SRC"
    DOWNLOADS = "MAP_READ|COPY_DST"


def span_of(tensor: torch.Tensor) -> int:
    """Returns how many elements of memory lie from the first element of a tensor to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0


def aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


@dataclass(order=True)
class Buffer:
    number: int  # No other buffer has it. Of equal idle buffers the oldest is taken, so that calls repeat exactly.
    handle: Any = field(compare=False)
    kind: tuple[Use, int] = field(compare=False)  # It holds the buffer's use and size.
    last_call: int = field(default=0, compare=False)


class Shelf:
    """Idle buffers, by use and size."""

    def __init__(self) -> None:
        self._idle: defaultdict[tuple[Use, int], list[Buffer]] = defaultdict(list)

    def put(self, buffer: Buffer) -> None:
        bisect.insort(self._idle[buffer.kind], buffer)

    def take(self, kind: tuple[Use, int]) -> Buffer | None:
        return self._idle[kind].pop(0) if self._idle[kind] else None

    def take_all(self) -> list[Buffer]:
        buffers = list(itertools.chain.from_iterable(self._idle.values()))
        self._idle.clear()
        return buffers


class Pool:
    """The buffers of one device that no call is using."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._shelf = Shelf()
        self._numbers = itertools.count()
        self._calls = 0
        self._lock = threading.RLock()  # The garbage collector can end a failed call while this thread holds it.

    def kind_for(self, use: Use, size: int) -> tuple[Use, int]:
        """Rounds a size up to a power of two where the device allows it, so that a buffer serves other sizes too."""
        return use, max(min(ceil_pow2(size), self._device.limits.tensor_bytes), aligned(size))

    def create(self, use: Use, size: int) -> Buffer:
        try:
            return Buffer(
                next(self._numbers), self._device.handle.create_buffer(size=size, usage=use.value), (use, size)
            )
        except self._device.wgpu.GPUError as error:
            raise VulkanError(f"{self._device.name} could not allocate {size} bytes.\n{error}") from None

    def take(self, kind: tuple[Use, int]) -> Buffer:
        with self._lock:
            return self._shelf.take(kind) or self.create(*kind)

    def end_call(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            self._calls += 1
            for buffer in buffers:
                buffer.last_call = self._calls
                self._shelf.put(buffer)
            for buffer in self._shelf.take_all() if self._calls % _IDLE_CALLS == 0 else ():
                self._shelf.put(buffer) if self._calls - buffer.last_call < _IDLE_CALLS else buffer.handle.destroy()


pool_of = functools.cache(Pool)
