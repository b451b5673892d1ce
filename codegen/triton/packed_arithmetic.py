"""Keeps packed 16-bit integer instructions, which ptxas miscompiles, out of the Triton kernels of our graphs.

LLVM computes an index that it knows to be small in 16 bits, and packs two such additions into one instruction. On
sm_90, ptxas can lose an operand of that instruction. Triton has no option against the packing, so we rewrite the PTX of
each kernel that carries our mark before ptxas sees it. Other kernels in the process are built as usual.
"""

import functools
import re
from contextvars import ContextVar
from typing import Any

from torch._inductor.utils import Placeholder

_MARK = "# Built without packed 16-bit arithmetic."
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
# Only the first stage of a build sees the kernel's source, but every stage gets the same object of options.
_options_of_marked_build: ContextVar[Any] = ContextVar("inductor_ext marked build", default=None)


def marked(source: str) -> str:
    """The source of a kernel, whose name is still a placeholder, with our mark in its function.

    Triton's cache key covers the function's text, so a marked kernel never shares a binary with an unmarked one. The
    source calls ``install`` itself, because it may be built in one of Inductor's worker processes.
    """
    request = f"from {__name__} import install as install_unpacking\ninstall_unpacking()\n"
    return request + _SIGNATURE.sub(rf"\g<0>    {_MARK}\n", source, count=1)


@functools.cache
def install() -> None:
    """Has this process build marked kernels with one instruction for each half of a packed instruction."""
    from triton.backends import backends
    from triton.compiler import ASTSource

    if "nvidia" not in backends:  # this build of Triton is for other hardware
        return
    compiler = backends["nvidia"].compiler
    stock_make_ir, stock_make_ptx = ASTSource.make_ir, compiler.make_ptx

    def make_ir(self: Any, target: Any, options: Any, *rest: Any) -> Any:
        if _MARK in self.fn.src:
            _options_of_marked_build.set(options)
        return stock_make_ir(self, target, options, *rest)

    def make_ptx(self: Any, source: str, metadata: Any, options: Any, *rest: Any) -> str:
        ptx = stock_make_ptx(self, source, metadata, options, *rest)
        return _PACKED.sub(_BY_HALVES, ptx) if options is _options_of_marked_build.get() else ptx

    ASTSource.make_ir, compiler.make_ptx = make_ir, make_ptx
