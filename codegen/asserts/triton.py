"""Writes checks and traps in Triton."""

import hashlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V

from inductor_ext._core.compat.single_objects import KERNEL_METADATA
from inductor_ext.codegen.asserts import ptx
from inductor_ext.codegen.asserts.text import Message, inert
from inductor_ext.codegen.common.arithmetic import hint
from inductor_ext.codegen.common.target import TritonTarget

_MOST_THREADS = 1024
_LARGE = 1 << 21  # This many elements fill a GPU even if each thread takes 16 of them.


def set_flag(kernel: Any, flag: str, failed: CSEVariable, index: sympy.Expr) -> None:
    """Sets the flag if the sum of ``failed`` is not zero. ``failed`` holds booleans, or zeros and NaNs."""
    indexing = kernel.indexing(index, dense_indexing=True)
    counts = failed if failed.dtype != torch.bool else f"{failed}.to(tl.int32)"
    counts = f"tl.where({indexing.mask_str}, {counts}, 0)" if indexing.has_mask() else counts
    if not _is_large_and_flat(kernel):
        kernel.stores.writeline(f"tl.store({flag}, 1, tl.sum({counts} + tl.zeros([1], tl.int32)) != 0)")
        return
    # Each thread tests its own vector, so no warp waits for another. With two vectors for each thread, the extra work
    # hides behind the loads.
    kernel.min_elem_per_thread = max(kernel.min_elem_per_thread, 16)
    sums = f"tl.sum(tl.reshape(tl.broadcast_to({counts}, [XBLOCK]), [XBLOCK // 8, 8]), 1)"
    kernel.stores.writeline(f"tl.store({flag} + tl.zeros([XBLOCK // 8], tl.int32), 1, {sums} != 0)")


def _is_large_and_flat(kernel: Any) -> bool:
    is_plain = type(kernel) is TritonKernel and not kernel.features.is_reduction() and not config.combo_kernels
    return is_plain and kernel.triton_tensor_ndim() == 1 and hint(kernel.numels["x"]) >= _LARGE


def store_offender(kernel: Any, flag: str, offender: CSEVariable, index: sympy.Expr) -> None:
    """Makes each thread that meets an offender store it in the flag, so that no thread waits for another."""
    words = _offending_words(kernel, offender, index)
    if _has_ptx():
        # With ``tl.store``, Triton would first move the words through shared memory, into the layout of the addresses.
        kernel.compute.writeline(_assembly(ptx.STORE_UNLESS_ZERO, [_one_for_each_thread(words, offender), flag]))
    else:
        kernel.compute.writeline(
            f"tl.store({flag} + tl.zeros({words}.shape, tl.int32), {words}.to(tl.uint64), {words} != 0)"
        )


def trap_on_flag(kernel: Any, flag: CSEVariable | str, message: str) -> None:
    # Triton's cache key may not cover the value of a global, so the global's name holds a hash of the message.
    constant = kernel.helper_functions.add(
        f'from urllib.parse import unquote\n{{name}} = tl.constexpr(unquote("{inert(message)}"))',
        base_name=f"message_{hashlib.sha256(message.encode()).hexdigest()[:12]}_",
    )
    # Only one thread may fail. Triton would repeat a smaller tensor over the threads, and each copy would print.
    others = f"tl.arange(0, {_MOST_THREADS}) != 0"
    live = flag if kernel._has_constant_xmask() else f"tl.where(xmask, {flag}, 0)"
    kernel.stores.writeline(
        f"tl.device_assert((tl.max({live} + tl.zeros([1], tl.int32)) == 0) | ({others}), {constant})"
    )
    KERNEL_METADATA.put((kernel, "inductor_meta_common"), lambda stock: {**stock(), "assert_indirect_indexing": True})


def trap_on_offender(kernel: Any, offender: CSEVariable, index: sympy.Expr, message: Message) -> None:
    words, text = _offending_words(kernel, offender, index), "?".join(map(inert, message.texts))
    if not _has_ptx():  # Triton's own assert takes a constant text, so it cannot show the numbers.
        kernel.compute.writeline(f'tl.device_assert({words} == 0, "{text}")')
        return
    sizes = [f"tl.full([], {kernel.kexpr(kernel.rename_indexing(size))}, tl.int64)" for size in message.sizes]
    kernel.compute.writeline(f"# {text}")
    kernel.compute.writeline(
        _assembly(ptx.print_and_trap_unless_zero(message), [_one_for_each_thread(words, offender), *sizes])
    )


def _offending_words(kernel: Any, offender: CSEVariable, index: sympy.Expr) -> str:
    """Defines a tensor with the bits of ``offender`` in the live lanes, and zero elsewhere. Returns its name."""
    assert offender.dtype is not None
    is_float = offender.dtype.is_floating_point
    unsigned = "tl.uint32" if is_float else "tl.int1" if offender.dtype == torch.bool else "tl.uint64"
    bits = f"{offender}.to(tl.float32).to({unsigned}, bitcast=True)" if is_float else f"{offender}.to({unsigned})"
    indexing, name = kernel.indexing(index, dense_indexing=True), f"offenders{next(kernel.cse.iter_buffer_ids)}"
    is_live = indexing.mask_str if indexing.has_mask() else "True"
    kernel.compute.writeline(f"{name} = tl.where({is_live}, {bits}, tl.zeros([1], {unsigned}))")
    return name


def _one_for_each_thread(words: str, offender: CSEVariable) -> str:
    """Keeps the largest of each thread's words. Triton moves no data for a reshape that may reorder its elements."""
    threads = f"min({words}.numel, tl.extra.cuda.num_threads())"
    rows = f"tl.reshape({words}, [{threads}, {words}.numel // {threads}], can_reorder=True)"
    return f"{'triton_helpers.any' if offender.dtype == torch.bool else 'tl.max'}({rows}, 1).to(tl.uint64)"


def _has_ptx() -> bool:
    return TritonTarget(V.graph.get_current_device_or_throw()).has_ptx


def _assembly(code: str, operands: Sequence[str]) -> str:
    """Returns a call that runs ``code`` on operands of 64 bits. Triton demands a result, which nothing reads."""
    arguments = f'"{code}", "=r{",l" * len(operands)}", [{", ".join(operands)}]'
    return f"tl.inline_asm_elementwise({arguments}, tl.int32, is_pure=False, pack=1)"
