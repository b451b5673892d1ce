"""Finds the Vulkan devices, opens one, and builds shaders for it."""

import ctypes.util
import functools
import math
import re
import struct
import threading
from dataclasses import dataclass
from typing import Any

from inductor_ext._core.compat import reference_machine
from inductor_ext._core.decisions import log
from inductor_ext._core.errors import VulkanError
from inductor_ext._core.settings import VARIABLES, active_settings
from inductor_ext.codegen.vulkan import prelude

# These are wgpu's kinds of device, from the best to the worst, with our words for them.
_KINDS = {
    "DiscreteGPU": "a discrete GPU",
    "IntegratedGPU": "an integrated GPU",
    "Unknown": "a device of unknown kind",
    "CPU": "a software device, which runs shaders on the CPU",
}
_HOW_TO_GET_A_DEVICE = (
    "Install your GPU's Vulkan driver. On Debian and Ubuntu, `apt install mesa-vulkan-drivers` gives the loader, the"
    " drivers for Intel and AMD, and a software device that needs no GPU."
)
_LARGEST_TENSOR = (1 << 31) - 256  # Positions within a tensor then fit into int32.
_SHARED_BYTES = 17 << 10  # The largest tile of a matrix product needs this much shared memory.

# The prelude has faster forms for a device that does more than Vulkan demands. This shader finds out whether it does.
_PROBE = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(1) fn main() {
    x[0] = fma(x[0], x[1], x[2]);
    for (var at = 3; at < 6; at++) { x[at] = select(exp2(x[at]), 7.0, abs(x[at]) < 128.0); }
    for (var at = 6; at < 10; at++) { x[at] = bitcast<f32>(pack2x16float(vec2(x[at], 0.0)) | 0x3f800000u); }
}
"""
_PROBED_PRODUCT = (1 + 2**-12, 1 + 2**-12, -1 - 2**-11)  # It is 2**-24 if the product is not rounded, and else zero.
_PROBED_EXPONENTS = (-math.inf, math.inf, math.nan)
_PROBED_HALVES = {1 + 2**-11: 0x3C00, 1 + 3 * 2**-11: 0x3C02, 65520.0: 0x7C00, 3 * 2**-25: 0x0002}


@dataclass(frozen=True)
class Limits:
    """What the generated code depends on. The defaults are those of the fixed machine of ``generated_code``."""

    tensor_bytes: int = _LARGEST_TENSOR
    tensors: int = 63  # One shader can bind this many, besides the word for errors.
    has_float16: bool = True
    # Mesa's software device silently leaves a shader's loops after 65,535 iterations in all.
    cuts_loops_short: bool = False


def _wgpu() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise VulkanError(
            f"The Vulkan target needs the package wgpu ({error}). Install it with the extra 'vulkan', as in"
            " `pip install '.[vulkan]'` in a clone. It needs Python 3.11 or later."
        ) from None
    return wgpu


@functools.cache
def adapters() -> list[Any]:
    """Returns wgpu's adapters for Vulkan, the best first."""
    found = [each for each in _wgpu().gpu.enumerate_adapters_sync() if each.info["backend_type"] == "Vulkan"]
    if not found:
        has_loader = any(map(ctypes.util.find_library, ("vulkan", "vulkan-1")))
        lack = "The Vulkan loader found no device." if has_loader else "The Vulkan loader, libvulkan, is not installed."
        raise VulkanError(f"{lack} {_HOW_TO_GET_A_DEVICE}")
    return sorted(found, key=lambda adapter: list(_KINDS.values()).index(_kind(adapter)))


def _kind(adapter: Any) -> str:
    return _KINDS.get(adapter.info["adapter_type"], _KINDS["Unknown"])


def described(adapter: Any) -> str:
    return f"{adapter.info['device']}, {_kind(adapter)}"


def _lack(adapter: Any) -> str | None:
    if "shader-int64" not in adapter.features:
        return "64-bit integers"
    return "enough shared memory" if adapter.limits["max-compute-workgroup-storage-size"] < _SHARED_BYTES else None


def chosen_adapter(name: str) -> Any:
    """Returns the best adapter whose name holds ``name``, whatever the case of the letters."""
    named = [each for each in adapters() if name.lower() in each.info["device"].lower()]
    if not named:
        raise VulkanError(
            f"No Vulkan device has {name!r} in its name. Set {VARIABLES['ext.device']} to part of the name of one of"
            f" these: {'; '.join(map(described, adapters()))}."
        )
    if not (usable := [each for each in named if not _lack(each)]):
        raise VulkanError(f"{described(named[0])}, lacks {_lack(named[0])}. Update its driver, or use another device.")
    return usable[0]


def limits_of(adapter: Any) -> Limits:
    limits = adapter.limits
    return Limits(
        min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_TENSOR) // 256 * 256,
        min(limits["max-storage-buffers-per-shader-stage"] - 1, Limits.tensors),
        "shader-f16" in adapter.features,
        "llvmpipe" in adapter.info["device"],
    )


def limits_for(name: str) -> Limits:
    return Limits() if reference_machine.is_in_use() else limits_of(chosen_adapter(name))


def active_limits() -> Limits:
    """Returns the limits of the device that the active settings choose."""
    return limits_for(active_settings.get().device)


class Device:
    def __init__(self, adapter: Any) -> None:
        is_software = adapter.info["adapter_type"] == "CPU"
        (log.warning if is_software else log.info)("The Vulkan target uses %s.", described(adapter))
        self.wgpu, self.name, self.limits = _wgpu(), adapter.info["device"], limits_of(adapter)
        features = [each for each in ("shader-int64", "shader-f16", "timestamp-query") if each in adapter.features]
        self.handle = adapter.request_device_sync(required_features=features)
        self.pipeline = functools.lru_cache(4096)(self._built)
        self._traits = self._probed()

    def _probed(self) -> dict[str, bool]:
        numbers, usage = [*_PROBED_PRODUCT, *_PROBED_EXPONENTS, *_PROBED_HALVES], self.wgpu.BufferUsage
        buffer = self.handle.create_buffer_with_data(
            data=struct.pack(f"{len(numbers)}f", *numbers), usage=usage.STORAGE | usage.COPY_SRC
        )
        module = self.handle.create_shader_module(code=_PROBE)
        pipeline = self.handle.create_compute_pipeline(layout="auto", compute={"module": module})
        entries = [{"binding": 0, "resource": {"buffer": buffer}}]
        encoder = self.handle.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, self.handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
        work.dispatch_workgroups(1)
        work.end()
        self.handle.queue.submit([encoder.finish()])
        results = self.handle.queue.read_buffer(buffer)
        reals, words = results.cast("f"), results.cast("I")
        return {
            "HAS_IEEE_UNITS": reals[0] != 0 and reals[3:5].tolist() == [0, math.inf] and math.isnan(reals[5]),
            "ROUNDS_HALVES_TO_NEAREST": [word & 0xFFFF for word in words[6:]] == list(_PROBED_HALVES.values()),
        }

    def _built(self, source: str) -> tuple[Any, Any]:
        """Returns the pipeline of a generated shader, and the layout of its bindings."""
        accesses = re.findall(r"var<storage, (\w+)>", source)
        kinds = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": "read-only-storage" if access == "read" else "storage"} for access in accesses]
        entries = [{"binding": number, "visibility": "COMPUTE", "buffer": kind} for number, kind in enumerate(kinds)]
        traits = "".join(f"\nconst {name} = {str(holds).lower()};" for name, holds in self._traits.items())
        try:
            layout = self.handle.create_bind_group_layout(entries=entries)
            stage = {"module": self.handle.create_shader_module(code=prelude.linked(source) + traits)}
            whole = self.handle.create_pipeline_layout(bind_group_layouts=[layout])
            return self.handle.create_compute_pipeline(layout=whole, compute=stage), layout
        except self.wgpu.GPUError as error:
            raise VulkanError(f"{self.name} rejected a shader. TORCH_LOGS=output_code shows it.\n{error}") from None


_opening = threading.Lock()
_device_of = functools.cache(Device)


def opened(name: str) -> Device:
    with _opening:
        return _device_of(chosen_adapter(name))
