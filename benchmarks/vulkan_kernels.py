"""Prints, as CSV, the device time of our shaders for the pools, safe softmax and depthwise conv1d, beside a copy's.

A call's launches are recorded and then repeated in one submission, so no transfer and no Python is in a time. The copy
is a shader that moves as many bytes as the workload's inputs and outputs hold. Each result is checked against eager.
"""

import argparse
import csv
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from wgpu.backends import wgpu_native

from inductor_ext._core.settings import Settings
from inductor_ext._measure.accuracy import Difference, in_float64
from inductor_ext.benchmarks import workloads
from inductor_ext.benchmarks.sweep import sweep
from inductor_ext.benchmarks.workloads import Workload
from inductor_ext.codegen.vulkan.device import Device
from inductor_ext.codegen.vulkan.queue import Launch, Queue, queue_of
from inductor_ext.codegen.vulkan.runtime import Program
from inductor_ext.lowerings import FAMILIES

COLUMNS = ("workload", "group", "type", "copy µs", "ours µs", "matches eager")
_TYPES = (torch.float32, torch.float16)
_MICROSECONDS, _MOST_REPEATS = 2000, 50  # A timed submission takes about this long, or holds this many calls.
_ROUNDS = 5
_WAKING_SECONDS = 0.5
_COPY = """
@group(0) @binding(1) var<storage, read> source: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> copy: array<vec4<f32>>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) extent: vec3<u32>) {
    let at = id.x + id.y * extent.x * 256u;
    copy[at] = source[at];
}
"""
# The store is never reached, since the value stays in [0, 1]. It keeps the compiler from removing the loop.
_BUSY = """
@group(0) @binding(1) var<storage, read_write> unused: array<f32>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var value = f32(id.x);
    for (var step = 0; step < 10000; step++) { value = fract(value * 1.7 + 0.3); }
    if (value > 2.0) { unused[0] = value; }
}
"""


def _program() -> Program:
    return Program(Settings.read({}, FAMILIES).device)


def wake_device() -> None:
    """Keeps the device busy for a while, to raise its clock. A GPU lowers the clock while a workload compiles."""
    program, end = _program(), time.monotonic() + _WAKING_SECONDS
    busy, groups = program.add(_BUSY), 16
    while time.monotonic() < end:
        call = program.begin()
        call.allocate(unused=4)
        busy(call, "unused", groups=groups)
        call.download(unused=torch.empty(1))
        call.end()
        groups += groups // 2  # Growing launches fill the time on a slow device and on a fast one.


def launch_microseconds(device: Device, launches: Sequence[Launch]) -> float:
    """Returns how long the launches take, by the device's own clock."""
    handle = device.handle
    clock = handle.create_query_set(type="timestamp", count=2)
    readings = handle.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
    writes = {"query_set": clock, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
    tick = wgpu_native.lib.wgpuQueueGetTimestampPeriod(handle.queue._internal) / 1e3

    def microseconds(repeats: int) -> float:
        reading = handle.create_command_encoder()
        reading.resolve_query_set(clock, 0, 2, readings, 0)
        handle.queue.submit([queue_of(device).encoded([*launches] * repeats, (), writes), reading.finish()])
        start, end = handle.queue.read_buffer(readings).cast("Q")
        return (end - start) * tick / repeats

    repeats = min(max(int(_MICROSECONDS / microseconds(2)), 2), _MOST_REPEATS)
    return statistics.median(microseconds(repeats) for _ in range(_ROUNDS))


def device_microseconds(run: Callable[[], Any]) -> float:
    """Calls ``run`` once, and times its launches. If they have scalars, they must fit into one submission."""
    launches, submit = list[Launch](), Queue.submit

    def recorded(queue: Queue, own: Sequence[Launch], *rest: Any) -> None:
        launches.extend(own)
        submit(queue, own, *rest)

    with mock.patch.object(Queue, "submit", recorded):
        run()
    wake_device()
    return launch_microseconds(_program().device, launches)


def copy_microseconds(moved_bytes: int) -> float:
    def run() -> None:
        program, source = _program(), torch.randn(moved_bytes // 8)
        call = program.begin()
        call.upload(source=source)
        call.allocate(copy=source.nbytes)
        program.add(_COPY)(call, "source", "copy", groups=-(-source.numel() // 1024))
        call.download(copy=source[:1])
        call.end()

    return device_microseconds(run)


def covered(candidates: Sequence[Workload]) -> Iterator[Workload]:
    """Yields, in both of the target's types, the forward pools and softmaxes and the depthwise conv1d."""
    for each in candidates:
        is_depthwise = each.group == workloads.CONV and each.conv is not None and not each.conv.channels
        if is_depthwise or each.group in (workloads.POOL, workloads.SOFTMAX):
            yield from (replace(each, dtype=dtype) for dtype in _TYPES)


def measured(workload: Workload) -> list[Any]:
    fn, make = workload.build(torch.device("cpu"))
    args = make()
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="inductor_ext", dynamic=workload.dynamic, options={"ext.target": "vulkan"})
    outputs = tree_leaves(compiled(*args))
    ours = device_microseconds(lambda: compiled(*args))
    copy = copy_microseconds(sum(each.nbytes for each in (*args, *outputs)))
    matches = all(Difference(*pair).is_rounding for pair in zip(outputs, tree_leaves(fn(*in_float64(args)))))
    # A drawn workload's name holds the type that it was drawn with, which need not be the one that it ran in.
    name, dtype = re.sub(r" b?float\d+| #.*", "", workload.name), str(workload.dtype).removeprefix("torch.")
    return [name, workload.group, dtype, f"{copy:.1f}", f"{ours:.1f}", matches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=int, metavar="N", help="draw N workloads, in place of the fixed ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elements", type=int, help="shrink each workload to about this size, for a small device")
    args = parser.parse_args()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(COLUMNS)
    for workload in covered(sweep(args.sweep, args.seed) if args.sweep else workloads.WORKLOADS):
        writer.writerow(measured(workload.shrunk(args.elements) if args.elements else workload))


if __name__ == "__main__":
    main()
