"""Finds Intel's SYCL runtime among the installed wheels, and builds and loads ``host.cpp`` against it."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from inductor_ext._core.errors import SyclError
from inductor_ext.codegen.sycl import binding, cache

FOLDER = Path(__file__).parent

_CURE = "Install inductor-ext with its sycl extra (pip install '.[sycl]' in a clone; Linux on x86-64 only)."
_FIRST_USABLE_YEAR = 2026  # A release is numbered by its year.


def _installed(package: str, file: str) -> Path:
    try:
        listed = [each for each in metadata.files(package) or () if each.name == file]
    except metadata.PackageNotFoundError:
        listed = []
    if not listed or not Path(listed[0].locate()).exists():
        raise SyclError(f"The SYCL target needs {file} from the package {package}, which is not installed. {_CURE}")
    return Path(listed[0].locate()).resolve()


@functools.cache
def version() -> str:
    _installed("intel-sycl-rt", "libsycl.so")
    release = metadata.version("intel-sycl-rt")
    if int(release.partition(".")[0]) < _FIRST_USABLE_YEAR:
        raise SyclError(
            f"The SYCL target needs intel-sycl-rt {_FIRST_USABLE_YEAR}.0 or later. The installed {release} cannot "
            "build kernels, since its wheels lack the device libraries (such as libsycl-crt.bc) that its compiler "
            "links. An XPU build of torch pins this package, so move to torch 2.13 or later, or leave ext.target at "
            "auto. With any other build of torch, run: "
            "pip install --upgrade intel-sycl-rt intel-opencl-rt dpcpp-cpp-rt"
        )
    return release


def cpu_driver() -> Path:
    return _installed("intel-opencl-rt", "libintelocl.so")


def _build_host_library(libraries: Path) -> bytes:
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise SyclError(f"The SYCL target needs a C++ compiler, and found no {compiler}. Install g++, or set CXX.")
    source, headers = FOLDER / "host.cpp", libraries.parent / "include"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "host.so")
        command = [compiler, "-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-I{headers}", str(source)]
        command += ["-o", str(library), f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lsycl", "-lOpenCL"]
        # With the older RPATH tag, the search path also applies to libOpenCL, which has none of its own.
        command += ["-ldl", "-Wl,--disable-new-dtags"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SyclError(f"{compiler} could not build {source}:\n{done.stderr}")
        return library.read_bytes()


def host_path() -> Path:
    """Returns the path of the host library, and builds the library if the cache lacks it."""
    libraries = _installed("intel-sycl-rt", "libsycl.so").parent
    recipe = (FOLDER / "host.cpp").read_text(), Path(__file__).read_text()
    path = cache.entry(*recipe, version(), str(libraries)).with_suffix(".so")
    cache.read_or_build(path, lambda: _build_host_library(libraries))
    return path


@functools.cache
def host() -> ctypes.CDLL:
    return binding.load(str(host_path()), SyclError)


@functools.cache
def cpu_queue() -> int:
    """Returns an OpenCL queue of the CPU device. It neither depends on nor changes which devices SYCL sees."""
    library, driver, queue = host(), cpu_driver(), ctypes.c_void_p()
    try:
        library.opencl_open_cpu(os.fsencode(driver), ctypes.byref(queue))
    except SyclError as error:
        raise SyclError(f"The OpenCL driver {driver} gave no CPU device: {error}. {_CURE}") from None
    assert queue.value is not None
    return queue.value
