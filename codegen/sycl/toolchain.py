"""Finds Intel's SYCL runtime among the installed wheels, and builds and loads ``host.cpp`` against it."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any

from inductor_ext._errors import SyclError
from inductor_ext.codegen.sycl import cache

FOLDER = Path(__file__).parent

_CURE = "Install inductor-ext with its sycl extra (pip install '.[sycl]' in a clone; Linux on x86-64 only)."
_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
_SIGNATURES: dict[str, list[Any]] = {
    "open_cpu_queue": [c_void_p],
    "describe_device": [c_void_p, _Sink],
    "compile_source": [c_void_p, c_char_p, c_void_p, c_bool, _Sink],
    "load_image": [c_void_p, c_char_p, c_size_t, c_bool, c_void_p],
    "find_kernel": [c_void_p, c_char_p, c_bool, c_void_p],
    "launch_kernel": [c_void_p, c_void_p, c_void_p, c_int, c_int, c_bool],
}
_environment_lock = threading.Lock()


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
    return metadata.version("intel-sycl-rt")


def _build_host_library(libraries: Path) -> bytes:
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise SyclError(f"The SYCL target needs a C++ compiler, and found no {compiler}. Install g++, or set CXX.")
    source, headers = FOLDER / "host.cpp", libraries.parent / "include"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "host.so")
        command = [compiler, "-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-I{headers}", str(source)]
        command += ["-o", str(library), f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lsycl", "-lOpenCL"]
        command += ["-Wl,--disable-new-dtags"]  # so that the path also serves libOpenCL, which has none of its own
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SyclError(f"{compiler} could not build {source}:\n{done.stderr}")
        return library.read_bytes()


def _raise_on_error(error: bytes | None, function: Any, arguments: Any) -> None:
    if error is not None:
        raise SyclError(error.decode(errors="replace"))


@functools.cache
def host() -> ctypes.CDLL:
    libraries = _installed("intel-sycl-rt", "libsycl.so").parent
    recipe = (FOLDER / "host.cpp").read_text(), Path(__file__).read_text()
    path = cache.entry(*recipe, version(), str(libraries)).with_suffix(".so")
    cache.read_or_build(path, lambda: _build_host_library(libraries))
    library = ctypes.CDLL(str(path))
    for name, parameters in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = parameters, c_char_p, _raise_on_error
    return library


def collected(function: Callable[..., None], *args: Any) -> list[bytes]:
    """What a function of the host library hands to the sink that is its last parameter."""
    pieces: list[bytes] = []
    function(*args, _Sink(lambda address, size: pieces.append(ctypes.string_at(address, size))))
    return pieces


@functools.cache
def cpu_queue() -> int:
    library, driver, queue = host(), _installed("intel-opencl-rt", "libintelocl.so"), c_void_p()
    with _environment_lock:
        # The wheel registers its driver under a path that does not exist. OpenCL reads this variable only once.
        before = os.environ.get("OCL_ICD_FILENAMES")
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, [str(driver), before]))
        try:
            library.open_cpu_queue(ctypes.byref(queue))
        except SyclError as error:
            raise SyclError(
                "The SYCL runtime found no CPU device. If ONEAPI_DEVICE_SELECTOR is set, add opencl:cpu to it. If "
                f"other code starts OpenCL first, set OCL_ICD_FILENAMES={driver} before Python starts. It said: {error}"
            ) from None
        finally:
            if before is None:
                del os.environ["OCL_ICD_FILENAMES"]
            else:
                os.environ["OCL_ICD_FILENAMES"] = before
    assert queue.value is not None
    return queue.value
