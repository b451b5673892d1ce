"""The functions of ``host.cpp``, as Python calls them.

Run as a script, this is the process that builds kernels for the CPU device (see ``cpu_builder``). It imports only the
standard library, so that it starts at once.
"""

import ctypes
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
_FOR_EACH_API: dict[str, list[Any]] = {
    "describe": [c_void_p, _Sink],
    "load": [c_void_p, c_char_p, c_size_t, c_void_p],
    "find": [c_void_p, c_char_p, c_void_p],
    "launch": [c_void_p, c_void_p, c_void_p, c_int, c_int, c_bool],
}
_SIGNATURES: dict[str, list[Any]] = {
    **{f"{api}_{name}": parameters for api in ("sycl", "opencl") for name, parameters in _FOR_EACH_API.items()},
    "opencl_open_cpu": [c_char_p, c_void_p],
    "sycl_open_cpu": [c_void_p],
    "sycl_compile": [c_void_p, c_char_p, c_void_p, c_bool, _Sink],
}


def load(path: str, failure: type[Exception]) -> ctypes.CDLL:
    """Loads the built library at ``path``. A function of the library that fails raises ``failure``."""

    def raise_on_error(error: bytes | None, function: Any, arguments: Any) -> None:
        if error is not None:
            raise failure(error.decode(errors="replace"))

    library = ctypes.CDLL(path)
    for name, parameters in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = parameters, c_char_p, raise_on_error
    return library


def collected(function: Callable[..., None], *args: Any) -> list[bytes]:
    """Calls a function of the library, and returns the byte strings that it hands to its last parameter."""
    pieces: list[bytes] = []
    function(*args, _Sink(lambda address, size: pieces.append(ctypes.string_at(address, size))))
    return pieces


def compiled(
    library: ctypes.CDLL, queue: int | c_void_p, source: str, flags: Sequence[str], machine_code: bool
) -> list[bytes]:
    """Builds ``source`` for the device of a SYCL queue, and returns its images as machine code or as SPIR-V."""
    array = (c_char_p * (len(flags) + 1))(*map(os.fsencode, flags))
    return collected(library.sycl_compile, queue, source.encode(), array, machine_code)


def _serve(path: str) -> None:
    """Answers each source and its flags with the machine code or the compiler's error, until the input ends."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints must not land among the replies.
    library, queue = load(path, RuntimeError), c_void_p()
    library.sycl_open_cpu(ctypes.byref(queue))
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        source, flags = pickle.load(sys.stdin.buffer)
        try:
            reply: list[bytes] | str = compiled(library, queue, source, flags, machine_code=True)
        except RuntimeError as error:
            reply = str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
