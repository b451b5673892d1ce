"""``doctor``'s report: what is installed, and what each op becomes on each device."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
from rich.console import RenderableType

from inductor_ext._core.decisions import Choice
from inductor_ext._core.errors import SyclError, VulkanError
from inductor_ext._core.settings import VARIABLES, Settings
from inductor_ext._reports.probes import Cell
from inductor_ext._reports.report import Report, plain, table
from inductor_ext.codegen.sycl import toolchain
from inductor_ext.codegen.vulkan import device
from inductor_ext.lowerings import FAMILIES

_GENERATORS = {"cpp": "C++", "triton": "Triton", "sycl": "SYCL", "vulkan": "Vulkan"}


@dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    kind = "doctor"

    tools: dict[str, str]
    cells: list[Cell]

    def _parts(self, width: int) -> Iterator[RenderableType]:
        yield table(["tool", "found"], self.tools.items(), text_columns=2)
        yield plain("")
        columns = dict.fromkeys(f"{cell.device}, target {cell.target}" for cell in self.cells)
        names = dict.fromkeys(cell.op for cell in self.cells)
        rows = [[name, *(_summary(cell) for cell in self.cells if cell.op == name)] for name in names]
        yield table(["op", *columns], rows, text_columns=len(columns) + 1)
        places: dict[str, list[str]] = {}
        for cell in self.cells:
            if cell.fault:
                places.setdefault(cell.fault, []).append(f"{cell.op} ({cell.device}, {cell.target})")
        for fault, where in places.items():
            yield plain(f"\n{', '.join(where)}: {fault}")


def _summary(cell: Cell) -> str:
    if cell.fault:
        return "FAILED"
    languages = " and ".join(_GENERATORS.get(each, each) for each in cell.generators)
    return languages if cell.choice == Choice.INDUCTOR_IR else str(cell.choice)


def survey() -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Returns the tools that were found, and each pair of a device and a target that is worth trying."""
    settings = Settings.read({}, FAMILIES)
    tools = {"inductor-ext": metadata.version("inductor-ext"), "Python": platform.python_version()}
    tools |= {"torch": str(torch.__version__), "Triton": _triton(), "C++ compiler": _compiler()}
    tools["cpu"] = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    gpus = [name for name in ("cuda", "xpu") if torch.get_device_module(name).is_available()]
    tools |= {
        name: torch.get_device_module(name).get_device_name() if name in gpus else "none" for name in ("cuda", "xpu")
    }
    targets = [(name, "auto") for name in ("cpu", *gpus)]
    try:
        tools["SYCL"] = toolchain.version()
        targets += [("xpu", "sycl")] * ("xpu" in gpus)
        toolchain.cpu_queue()
        targets.append(("cpu", "sycl"))
    except SyclError as error:
        tools["SYCL"] = str(error)
    try:
        chosen = device.chosen_adapter(settings.device)
        listed = (device.described(each) + " (in use)" * (each is chosen) for each in device.adapters())
        tools["Vulkan"] = "\n".join([f"wgpu {metadata.version('wgpu')}", *listed])
        targets.append(("cpu", "vulkan"))
    except VulkanError as error:
        tools["Vulkan"] = str(error)
    return tools | {name: os.environ[name] for name in VARIABLES.values() if name in os.environ}, targets


def _triton() -> str:
    distributions = metadata.packages_distributions().get("triton")
    return metadata.version(distributions[0]) if distributions else "none; only GPUs need it"


def _compiler() -> str:
    name = next(filter(None, torch._inductor.config.cpp.cxx))
    if not shutil.which(name):
        return f"no {name}; install it, or set CXX"
    return subprocess.run([name, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
