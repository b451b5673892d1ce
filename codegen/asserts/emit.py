"""Writes checks and traps into the kernels that the scheduler fused them into."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.cpp import CppVecKernel
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext._core.compat.single_objects import KERNEL_METADATA, NODE_CODEGEN
from inductor_ext.codegen.asserts.nodes import Check, KernelEffect, Trap, WritesChecks
from inductor_ext.codegen.asserts.text import inert
from inductor_ext.codegen.common.arithmetic import hint

_MOST_THREADS = 1024
_LARGE = 1 << 21  # This many elements fill a GPU even if each thread takes 16 of them.
# ATen tests a mask of several vectors lane by lane, so this function merges the vectors first.
_ANY_LANE = (
    "[](auto mask) { auto any = mask[0];"
    " for (int part = 1; part < mask.size() / any.size(); part++) any = any | mask[part];"
    " return !at::vec::VecMask<typename decltype(any)::value_type, 1>(any).all_zero(); }"
)


def take_over_codegen(node: SchedulerNode) -> None:
    """Makes the scheduler node of a check or a trap write its effect where it would write a store."""
    effect = node.node
    assert isinstance(effect, KernelEffect)

    def codegen(stock: Callable[..., None], index_vars: Sequence[Sequence[sympy.Expr]]) -> None:
        with V.set_ops_handler(_EffectHandler(V.get_ops_handler(), effect)):
            stock(index_vars)

    NODE_CODEGEN.put((node, "codegen"), codegen)


class _EffectHandler(WrapperHandler):
    def __init__(self, inner: Any, effect: KernelEffect) -> None:
        super().__init__(inner)
        self._effect = effect

    def load(self, name: str, index: sympy.Expr) -> Any:
        return None if name == self._effect.flags else self._inner.load(name, index)

    def device_assert_async(self, cond: Any, msg: str) -> None:
        pass

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        effect, kernel = self._effect, V.kernel
        if isinstance(effect, Trap):
            for slot, message in effect.messages.items():
                _triton_trap(kernel, self._load_flag(slot), message)
            return
        assert isinstance(effect, Check)
        flag = _flag_address(effect.flags, effect.slot)
        if isinstance(kernel, TritonKernel):
            _triton_check(kernel, flag, value, index)
        elif isinstance(kernel, WritesChecks):
            kernel.set_flag_if(value, flag)
        else:
            _cpp_check(kernel, flag, value)

    def _load_flag(self, slot: int) -> CSEVariable | str:
        flags = self._effect.flags
        if V.graph.get_numel(flags) == 1:  # This kernel may itself compute the flag.
            return self._inner.load(flags, sympy.S.Zero)
        return f"tl.load({_flag_address(flags, slot)})"


def _flag_address(flags: str, slot: int) -> str:
    """Returns the address of a flag. The slot is an argument of the kernel, so that equal layers share one kernel.

    Inductor specialises a kernel on an integer argument that is 1 or a multiple of 16, so the argument is ``2*slot +
    3``.
    """
    args = V.kernel.args
    return f"{args.input(flags)} + (({args.seed_offset('flag_slot', 2 * slot + 3)} - 3) >> 1)"


def _triton_check(kernel: Any, flag: str, failed: CSEVariable, index: sympy.Expr) -> None:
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


def _triton_trap(kernel: Any, flag: CSEVariable | str, message: str) -> None:
    # Triton's cache key may not cover the value of a global, so the global's name holds a hash of the message.
    constant = kernel.helper_functions.add(
        f'from urllib.parse import unquote\n{{name}} = tl.constexpr(unquote("{inert(message)}"))',
        base_name=f"message_{hashlib.sha256(message.encode()).hexdigest()[:12]}_",
    )
    # Only one thread may fail. Triton would repeat a smaller tensor over the threads, and each copy would print.
    others = f"tl.arange(0, {_MOST_THREADS}) != 0"
    live = f"tl.where(xmask, {flag}, 0)" if _has_idle_lanes(kernel) else flag
    kernel.stores.writeline(
        f"tl.device_assert((tl.max({live} + tl.zeros([1], tl.int32)) == 0) | ({others}), {constant})"
    )
    KERNEL_METADATA.put((kernel, "inductor_meta_common"), lambda stock: {**stock(), "assert_indirect_indexing": True})


def _has_idle_lanes(kernel: TritonKernel) -> bool:
    return not kernel._has_constant_xmask()


def _cpp_check(kernel: Any, flag: str, failed: Any) -> None:
    if isinstance(kernel, CppVecKernel) and failed.is_vec:
        # Any vector can have idle lanes, not only the last: a vector of bytes holds more elements than a loop's step.
        mask, live = f"decltype({failed})", kernel.index_to_str(kernel.num_elems)
        failed = f"{_ANY_LANE}({mask}::set({mask}::from(false), {failed}, {live}))"
    kernel.stores.writeline(f"if ({failed}) *const_cast<volatile int32_t*>({flag}) = 1;")
