"""Builds kernels for the CPU device in a helper process, which starts at the first build and ends with this one.

SYCL builds only for a device that it has listed, and it lists the devices once in a process. An XPU build of torch has
it do so before we can name the CPU driver. The driver likewise reads its compiler's options once, from the environment.
In a process of our own, we are first with both, and the user's environment stays as it is.
"""

import atexit
import contextlib
import functools
import mmap
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

from inductor_ext._core.errors import SyclError
from inductor_ext.codegen.sycl import binding, toolchain

# The CPU driver of release 2026.2 has a pass that moves chains of scalar integer operations into vector registers. With
# AVX-512 it encodes the all-ones operand of a complement as a compare into a mask register, so ``~x`` is computed from
# whatever the vector register held before. The pass can run again once every supported driver has mended it.
FAULTY_PASS_OFF = "disable-x86-scalar-to-vector"


@functools.cache
def _driver_options() -> str:
    """Returns the option that turns the faulty pass off.

    A driver hangs on an option that it does not know, so the option is first looked for in the driver's file.
    """
    with toolchain.cpu_driver().open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return f"-{FAULTY_PASS_OFF}" if content.find(FAULTY_PASS_OFF.encode()) >= 0 else ""


def _environment() -> dict[str, str]:
    return os.environ | {
        "OCL_ICD_FILENAMES": str(toolchain.cpu_driver()),  # The wheel registers it under a path that does not exist.
        "OCL_ICD_VENDORS": str(toolchain.FOLDER),  # This folder lists no driver, so the system's are not loaded.
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        "SYCL_CACHE_PERSISTENT": "0",  # SYCL's own cache is not keyed on the driver's options.
        "CL_CONFIG_LLVM_OPTIONS": _driver_options(),
    }


class _Helper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            command = [sys.executable, "-S", binding.__file__, str(toolchain.host_path())]
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=toolchain.FOLDER,  # It may outlive the user's working folder.
                env=_environment(),
                start_new_session=True,  # This keeps the terminal's Ctrl-C from it.
            )
        return self._process

    def ask(self, source: str, flags: Sequence[str]) -> list[bytes] | str:
        with self._lock:
            process = self._started()
            assert process.stdin and process.stdout
            try:
                pickle.dump((source, list(flags)), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                self._log.seek(0)
                said = self._log.read().decode(errors="replace")
                self.stop()
                raise SyclError(
                    f"The SYCL compiler's process ended with status {process.returncode}.\n{said}"
                ) from None
            except BaseException:
                self.stop()  # Otherwise its answer to this build would be taken for that to the next.
                raise

    def stop(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            # Leaving the block closes the pipes and waits. Closing fails if a request was left unsent.
            with self._log, contextlib.suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


_helpers: dict[int, _Helper] = {}  # Each process has its own, since a fork must not share its parent's pipes.


def _helper() -> _Helper:
    return _helpers.setdefault(os.getpid(), _Helper())


atexit.register(lambda: _helper().stop())


def machine_code(source: str, flags: Sequence[str]) -> list[bytes] | str:
    """Returns the images that ``source`` builds to, or the compiler's message if it rejects the source."""
    return _helper().ask(source, flags)
