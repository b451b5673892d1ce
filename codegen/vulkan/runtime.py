"""The classes that generated wrappers call. ``transfers`` decides what they are told to move, and when."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.codegen.vulkan.device import Device, opened
from inductor_ext.codegen.vulkan.homes import stored_dtype
from inductor_ext.codegen.vulkan.memory import ALIGNMENT, Buffer, Pool, Shelf, Use, aligned, pool_of, span_of
from inductor_ext.codegen.vulkan.queue import SCALAR_BYTES, Copy, Launch, queue_of

_ERRORS = "errors"  # A call keeps its word for errors under this name, which no buffer of Inductor's has.
_SUBMITTED_TOGETHER = 24  # The device starts on this many launches while the host prepares the next ones.
_STAGED_BYTES = 64 << 20  # Tensors travel together until they take this much memory.
_MOST_BIND_GROUPS = 1024  # A shader remembers this many sets of buffers, because binding a new set is slow.


class Program:
    """The shaders of one generated module, and the frozen weights that it keeps on the device."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self.weights: dict[str, tuple[Tensor, Buffer]] = {}

    @functools.cached_property
    def device(self) -> Device:
        return opened(self._device_name)

    def add(self, source: str, errors: Sequence[str] = ()) -> "Kernel":
        return Kernel(source, errors)

    def begin(self) -> "Call":
        return Call(self)


class Kernel:
    """A callable shader, which is built at its first launch. If it can fail, it reports one of ``errors``."""

    def __init__(self, source: str, errors: Sequence[str]) -> None:
        self.source = source
        self.errors = errors
        self.bind_groups: dict[tuple[int, ...], Any] = {}

    def __call__(self, call: "Call", *names: str, sizes: Sequence[int] = (), groups: int) -> None:
        if groups:
            call.launch(self, names, sizes, groups)


class Call:
    """One run of a graph. It owns its buffers until it ends, so several threads can run graphs at once."""

    def __init__(self, program: Program) -> None:
        self._buffers: dict[str, Buffer] = {}
        self._freed = Shelf()  # The launches that use these may not have been submitted, so no other call may get them.
        self._program, self._device = program, program.device
        self._pool, self._queue = pool_of(self._device), queue_of(self._device)
        self._weights: dict[str, Buffer] = {}
        self._uploaded: dict[str, Tensor] = {}
        self._launches: list[Launch] = []
        self._scalars = bytearray(ALIGNMENT)  # A launch that has no scalars of its own reads these zeros.
        self._errors: list[str] = []
        # The wrapper calls this last. If the graph raises, it runs when the wrapper's frame goes.
        self.end = weakref.finalize(self, _give_back, self._pool, self._buffers, self._freed)

    def _take(self, use: Use, size: int) -> Buffer:
        kind = self._pool.kind_for(use, size)
        return self._freed.take(kind) or self._pool.take(kind)

    def allocate(self, **sizes: int) -> None:
        for name, size in sizes.items():
            self._buffers[name] = self._take(Use.SHADERS, size)

    def free(self, *names: str) -> None:
        for name in names:
            self._uploaded.pop(name, None)
            if name not in self._weights:
                self._freed.put(self._buffers.pop(name))

    def upload(self, **tensors: Tensor) -> None:
        self._uploaded |= tensors
        self.allocate(**{name: _bytes_on_device(tensor) for name, tensor in tensors.items()})
        self._send(tensors, self._buffers)

    def keep(self, **tensors: Tensor) -> None:
        """Uploads frozen weights at the first call. They stay on the device for as long as their module lives."""
        kept = self._program.weights
        new = {name: tensor for name, tensor in tensors.items() if name not in kept or kept[name][0] is not tensor}
        buffers = {name: self._pool.create(Use.SHADERS, aligned(_bytes_on_device(each))) for name, each in new.items()}
        self._send(new, buffers)
        kept |= {name: (new[name], buffer) for name, buffer in buffers.items()}
        self._weights = {name: kept[name][1] for name in tensors}

    def _send(self, tensors: Mapping[str, Tensor], buffers: Mapping[str, Buffer]) -> None:
        for offsets, size in _batches(tensors):
            staging, copies = self._take(Use.UPLOADS, size), []
            staging.handle.map_sync("WRITE", 0, size)
            for name, offset in offsets.items():
                values = _whole_span(tensors[name]).to(stored_dtype(tensors[name].dtype))
                staging.handle.write_mapped((ctypes.c_uint8 * values.nbytes).from_address(values.data_ptr()), offset)
                copies.append(Copy(staging.handle, offset, buffers[name].handle, 0, aligned(values.nbytes)))
            staging.handle.unmap()
            self._submit(copies)
            self._freed.put(staging)

    def download(self, *inputs: str, **own: Tensor) -> None:
        """Waits for the device, and fills the tensors. The gaps of an input may hold other data, and are left alone."""
        tensors = {name: self._uploaded[name] for name in inputs} | own
        for offsets, size in _batches(tensors):
            staging = self._take(Use.DOWNLOADS, size)
            sizes = {name: aligned(_bytes_on_device(tensors[name])) for name in offsets}
            self._submit(
                [Copy(self._buffers[name].handle, 0, staging.handle, offsets[name], sizes[name]) for name in offsets]
            )
            staging.handle.map_sync("READ_NOSYNC", 0, size)
            # Torch warns of a read-only view, so it gets the array under the view. It copies on all its threads.
            memory = staging.handle.read_mapped(copy=False).obj
            for name, offset in offsets.items():
                tensor = tensors[name].data if name in inputs else _whole_span(tensors[name])
                values = torch.frombuffer(memory, dtype=stored_dtype(tensor.dtype), offset=offset)
                tensor.copy_(values.as_strided(tensor.shape, tensor.stride()))
            staging.handle.unmap()
            self._freed.put(staging)

    def launch(self, kernel: Kernel, names: Sequence[str], sizes: Sequence[int], groups: int) -> None:
        if kernel.errors and _ERRORS not in self._buffers:
            self.upload(**{_ERRORS: torch.zeros(1, dtype=torch.int32, device="cpu")})
        names = [*names, _ERRORS] if kernel.errors else names
        buffers = [self._weights.get(name) or self._buffers[name] for name in names]
        scalars = struct.pack(f"II{len(sizes)}q", 0, len(self._errors), *sizes)
        if len(self._launches) >= _SUBMITTED_TOGETHER or len(self._scalars) + aligned(len(scalars)) > SCALAR_BYTES:
            self._submit()
        scalars_at = len(self._scalars) if sizes or kernel.errors else 0
        self._scalars += scalars.ljust(aligned(len(scalars)), b"\0") if scalars_at else b""
        self._errors += kernel.errors
        pipeline, layout = self._device.pipeline(kernel.source)
        if not (bind_group := kernel.bind_groups.get(key := tuple(buffer.number for buffer in buffers))):
            resources = [{"buffer": self._queue.scalars, "size": aligned(len(scalars))}]
            resources += [{"buffer": buffer.handle} for buffer in buffers]
            entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
            if len(kernel.bind_groups) >= _MOST_BIND_GROUPS:
                kernel.bind_groups.clear()
            bind_group = kernel.bind_groups[key] = self._device.handle.create_bind_group(layout=layout, entries=entries)
        self._launches.append(Launch(pipeline, bind_group, scalars_at, groups))

    def _submit(self, copies: Sequence[Copy] = ()) -> None:
        self._queue.submit(self._launches, self._scalars, copies)
        self._launches, self._scalars = [], bytearray(ALIGNMENT)

    def check(self) -> None:
        """Raises the first error that a shader has reported."""
        if _ERRORS in self._buffers:
            self.download(_ERRORS)
            if code := int(self._uploaded[_ERRORS]):
                raise RuntimeError(self._errors[code - 1])


def _give_back(pool: Pool, buffers: dict[str, Buffer], freed: Shelf) -> None:
    pool.end_call([*buffers.values(), *freed.take_all()])


def _whole_span(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided([span_of(tensor)], [1])


def _bytes_on_device(tensor: Tensor) -> int:
    return span_of(tensor) * stored_dtype(tensor.dtype).itemsize


def _batches(tensors: Mapping[str, Tensor]) -> Iterator[tuple[dict[str, int], int]]:
    """Yields the offsets of the tensors that share a staging buffer, and the size that the buffer needs."""
    offsets: dict[str, int] = {}
    size = 0
    for name, tensor in tensors.items():
        if not tensor.numel():
            continue
        needed = aligned(_bytes_on_device(tensor))
        if offsets and size + needed > _STAGED_BYTES:
            yield offsets, size
            offsets, size = {}, 0
        offsets[name] = size
        size += needed
    if offsets:
        yield offsets, size
