"""Works around a fault of Triton and a fault of ptxas when the kernels of our graphs are built for NVIDIA GPUs.

Triton has no option for either, so we wrap the stages of its build. The wrappers act only on a kernel that carries our
mark, and other kernels in the process are built as usual.
"""

import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch._inductor.utils import Placeholder

from inductor_ext._decisions import log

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
    """The source of a kernel, whose name is still a placeholder, with our mark in its function.

    Triton's cache key covers the function's text, so a marked kernel never shares a binary with an unmarked one. The
    source calls ``install`` itself, because it may be built in one of Inductor's worker processes.
    """
    request = f"from {__name__} import install as install_mends\ninstall_mends()\n"
    return request + _SIGNATURE.sub(rf"\g<0>    {_MARK}\n", source, count=1)


@functools.cache
def install() -> None:
    """Wraps the stages of Triton's builds in this process."""
    from triton.backends import backends

    if "nvidia" in backends:  # Otherwise this Triton is for other hardware.
        _notice_marks()
        _split_packed_instructions(backends["nvidia"].compiler)
        _survive_the_layout_pass(backends["nvidia"].compiler)


def _marked_build(options: Any) -> _MarkedBuild | None:
    build = _latest_build.get()
    return build if build and build.options is options else None


def _notice_marks() -> None:
    from triton.compiler import ASTSource

    stock = ASTSource.make_ir

    def make_ir(self: Any, target: Any, options: Any, *rest: Any) -> Any:
        first_stage = functools.partial(stock, self, target, options, *rest)
        _latest_build.set(_MarkedBuild(self.name, options, first_stage) if _MARK in self.fn.src else None)
        return first_stage()

    ASTSource.make_ir = make_ir


def _split_packed_instructions(compiler: Any) -> None:
    """Replaces each packed 16-bit integer instruction in the PTX with one instruction for each half.

    LLVM computes an index that it knows to be small in 16 bits, and packs two such additions into one instruction. On
    sm_90, ptxas can lose an operand of that instruction.
    """
    stock = compiler.make_ptx

    def make_ptx(self: Any, source: str, metadata: Any, options: Any, *rest: Any) -> str:
        ptx = stock(self, source, metadata, options, *rest)
        return _PACKED.sub(_BY_HALVES, ptx) if _marked_build(options) else ptx

    compiler.make_ptx = make_ptx


def _survive_the_layout_pass(compiler: Any) -> None:
    """If Triton's passes fail on a kernel, builds it again without the optimisation that removes layout conversions.

    In Triton 3.6 that pass can use a value before its definition, when several stores follow a reduction's loop. Our
    ops change which nodes share a kernel, so our graph can meet the fault where stock's does not.
    """
    from triton._C.libtriton import passes

    stock_stage, stock_pass = compiler.make_ttgir, passes.ttgpuir.add_remove_layout_conversions

    def add_pass(*args: Any, **kwargs: Any) -> None:
        if not _keeps_conversions.get():
            stock_pass(*args, **kwargs)

    def make_ttgir(module: Any, metadata: Any, options: Any, *rest: Any) -> Any:
        try:
            return stock_stage(module, metadata, options, *rest)
        except RuntimeError as error:
            if not (build := _marked_build(options)):
                raise
            log.warning("%s is built again with its layout conversions, and may be slow: %s", build.name, error)
            fresh = compiler.make_ttir(build.first_stage(), metadata, options, *rest)
            outer = _keeps_conversions.set(True)
            try:
                return stock_stage(fresh, metadata, options, *rest)
            finally:
                _keeps_conversions.reset(outer)

    compiler.make_ttgir, passes.ttgpuir.add_remove_layout_conversions = staticmethod(make_ttgir), add_pass
