"""Works around a fault of Triton and a fault of ptxas when the kernels of our graphs are built for NVIDIA GPUs.

Triton has no option for either, so we wrap the stages of its build. The wrappers act only on a kernel that carries our
mark, and other kernels in the process are built as usual.
"""

import functools
import pkgutil
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch._inductor.utils import Placeholder

from inductor_ext._core.compat.patches import PatchSet
from inductor_ext._core.decisions import log

_BUILDS: PatchSet[None] = PatchSet("mends of Triton's builds")
_NVIDIA = "triton.backends.nvidia.compiler.CUDABackend"
_UNTIL_LAYOUTS_ARE_SAFE = "Triton 3.6 is no longer supported"

# Triton's cache key does not cover this file, so the mark's text must change whenever the wrappers' output does.
_MARK = "# Built with the mends of inductor-ext."
_SIGNATURE = re.compile(rf"^def {Placeholder.KERNEL_NAME}\(.*?\):\n", re.MULTILINE | re.DOTALL)
_PACKED = re.compile(r"^\s*(add|min|max)\.([su]16)x2\s+(\S+), (\S+), (\S+);", re.MULTILINE)
_BY_HALVES = r"""
    {
    .reg .b32 whole;
    .reg .b16 a_low, a_high, b_low, b_high;
    mov.b32 whole, \4;
    mov.b32 {a_low, a_high}, whole;
    mov.b32 whole, \5;
    mov.b32 {b_low, b_high}, whole;
    \1.\2 a_low, a_low, b_low;
    \1.\2 a_high, a_high, b_high;
    mov.b32 \3, {a_low, a_high};
    }"""


@dataclass(frozen=True)
class _MarkedBuild:
    name: str
    options: Any  # Only the first stage of a build sees the kernel's source, but every stage gets this same object.
    first_stage: Callable[[], Any]


_latest_build: ContextVar[_MarkedBuild | None] = ContextVar("inductor_ext marked build", default=None)
_keeps_conversions = ContextVar("inductor_ext keeps layout conversions", default=False)


def marked(source: str) -> str:
    """Adds our mark to the function in a kernel's source, in which the kernel's name is still a placeholder.

    Triton's cache key covers the function's text, so a marked kernel never shares a binary with an unmarked one. The
    source calls ``install`` itself, because it may be built in one of Inductor's worker processes.
    """
    request = f"from {__name__} import install as install_mends\ninstall_mends()\n"
    return request + _SIGNATURE.sub(rf"\g<0>    {_MARK}\n", source, count=1)


def install() -> None:
    """Wraps the stages of Triton's builds in this process, unless this Triton is for other hardware."""
    from triton.backends import backends

    if "nvidia" in backends:
        _BUILDS.apply_for_good()


def _marked_build(options: Any) -> _MarkedBuild | None:
    build = _latest_build.get()
    return build if build and build.options is options else None


@_BUILDS.wraps("triton.compiler.ASTSource.make_ir", until="no other patch in this module is needed")
def first_stage_that_notices_marks(
    stock: Callable[..., Any], source: Any, target: Any, options: Any, *rest: Any
) -> Any:
    """Notes whether the kernel carries our mark, so that the later stages leave all other kernels alone."""
    first_stage = functools.partial(stock, source, target, options, *rest)
    _latest_build.set(_MarkedBuild(source.name, options, first_stage) if _MARK in source.fn.src else None)
    return first_stage()


@_BUILDS.wraps(f"{_NVIDIA}.make_ptx", until="the ptxas of every supported Triton is right; 12.8, 12.9 and 13.3 are not")
def ptx_without_packed_instructions(
    stock: Callable[..., Any], backend: Any, source: str, metadata: Any, options: Any, *rest: Any
) -> str:
    """Replaces each packed 16-bit integer instruction in the PTX with one instruction for each half.

    LLVM computes an index that it knows to be small in 16 bits, and packs two such additions into one instruction. On
    sm_90, ptxas can lose an operand of that instruction.
    """
    ptx = stock(backend, source, metadata, options, *rest)
    return _PACKED.sub(_BY_HALVES, ptx) if _marked_build(options) else ptx


@_BUILDS.wraps(f"{_NVIDIA}.make_ttgir", until=_UNTIL_LAYOUTS_ARE_SAFE)
def second_try_without_the_layout_pass(
    stock: Callable[..., Any], module: Any, metadata: Any, options: Any, *rest: Any
) -> Any:
    """If Triton's passes fail on a kernel, builds it again without the optimisation that removes layout conversions.

    In Triton 3.6 that pass can use a value before its definition, when several stores follow a reduction's loop. Our
    ops change which nodes share a kernel, so our graph can meet the fault where stock's does not.
    """
    try:
        return stock(module, metadata, options, *rest)
    except RuntimeError as error:
        if not (build := _marked_build(options)):
            raise
        log.warning("%s is built again with its layout conversions, and may be slow: %s", build.name, error)
        fresh = pkgutil.resolve_name(_NVIDIA).make_ttir(build.first_stage(), metadata, options, *rest)
        outer = _keeps_conversions.set(True)
        try:
            return stock(fresh, metadata, options, *rest)
        finally:
            _keeps_conversions.reset(outer)


@_BUILDS.wraps("triton._C.libtriton.passes.ttgpuir.add_remove_layout_conversions", until=_UNTIL_LAYOUTS_ARE_SAFE)
def optional_layout_pass(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Leaves the faulty pass out of the second try at building a kernel."""
    if not _keeps_conversions.get():
        stock(*args, **kwargs)
