"""Hands launches and copies to a device. It runs them in the order in which they were submitted."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from inductor_ext.codegen.vulkan.device import Device

SCALAR_BYTES = 1 << 16  # The scalars of all the launches of one submission lie in a buffer of this size.
_MOST_GROUPS = 65535  # Vulkan guarantees this many work-groups along one axis. A launch with more uses two axes.


class Launch(NamedTuple):
    pipeline: Any
    bind_group: Any
    scalars_at: int
    groups: int


class Copy(NamedTuple):
    """The arguments of wgpu's ``copy_buffer_to_buffer``."""

    source: Any
    source_offset: int
    destination: Any
    destination_offset: int
    size: int


class Queue:
    def __init__(self, device: Device) -> None:
        self._handle = device.handle
        self._lock = threading.Lock()
        self.scalars = self._handle.create_buffer(size=SCALAR_BYTES, usage="UNIFORM|COPY_DST")

    def encoded(self, launches: Sequence[Launch], copies: Sequence[Copy], timestamp_writes: Any = None) -> Any:
        encoder = self._handle.create_command_encoder()
        if launches:
            work = encoder.begin_compute_pass(timestamp_writes=timestamp_writes)
            for launch in launches:
                work.set_pipeline(launch.pipeline)
                work.set_bind_group(0, launch.bind_group, [launch.scalars_at])
                layers = -(-launch.groups // _MOST_GROUPS)
                work.dispatch_workgroups(-(-launch.groups // layers), layers)
            work.end()
        for copy in copies:
            encoder.copy_buffer_to_buffer(*copy)
        return encoder.finish()

    def submit(self, launches: Sequence[Launch], scalars: bytes | bytearray, copies: Sequence[Copy]) -> None:
        """Starts the launches, and then the copies. It does not wait for them."""
        commands = self.encoded(launches, copies)
        with self._lock:  # Another thread must not replace the scalars before these launches are in the queue.
            if any(launch.scalars_at for launch in launches):
                self._handle.queue.write_buffer(self.scalars, 0, scalars)
            self._handle.queue.submit([commands])


queue_of = functools.cache(Queue)
