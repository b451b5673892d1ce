"""Writes checks and traps into the kernels that the scheduler fused them into."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.cpp import CppVecKernel
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext._core.compat.single_objects import NODE_CODEGEN
from inductor_ext.codegen.asserts import triton
from inductor_ext.codegen.asserts.nodes import (
    OFFENDER,
    Check,
    KernelEffect,
    OffenderCheck,
    OffenderTrap,
    Trap,
    WritesChecks,
)

# ATen tests a mask of several vectors lane by lane, so this function merges the vectors first.
_ANY_LANE = (
    "[](auto mask) { auto any = mask[0];"
    " for (int part = 1; part < mask.size() / any.size(); part++) any = any | mask[part];"
    " return !at::vec::VecMask<typename decltype(any)::value_type, 1>(any).all_zero(); }"
)
# This function finds the offender in a vector. It tests bits, since a tiny negative float64 arrives as a float32 -0.0.
_FIRST_NONZERO_LANE = (
    "[](auto vector) { typename decltype(vector)::value_type lanes[decltype(vector)::size()], zero = 0;"
    " vector.store(lanes); int lane = 0; while (!std::memcmp(lanes + lane, &zero, sizeof zero)) lane++;"
    " return lanes[lane]; }"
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
        self._offender: Any = None

    def load(self, name: str, index: sympy.Expr) -> Any:
        return None if name == self._effect.flags else self._inner.load(name, index)

    def device_assert_async(self, cond: Any, msg: str) -> None:
        if msg == OFFENDER:
            self._offender = cond

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        effect, kernel = self._effect, V.kernel
        # Stock counts only nodes with a store as part of a kernel, and would write to memory whatever an effect reads.
        kernel.store_buffer_names.add(name)
        offender = value if self._offender is None else self._offender
        if isinstance(effect, Trap):
            for slot, message in effect.messages.items():
                triton.trap_on_flag(kernel, self._load_flag(effect.flags, slot), message.without_numbers)
            return
        if isinstance(effect, OffenderTrap):
            triton.trap_on_offender(kernel, offender, index, effect.message)
            return
        assert isinstance(effect, Check)
        is_float = effect.offender_dtype.is_floating_point
        if isinstance(kernel, WritesChecks):
            kernel.set_flag_if(value, effect.flags, _slot_argument(effect.slot), self._offender or 1, is_float)
            return
        flag = _flag_address(effect.flags, effect.slot)
        if isinstance(kernel, TritonKernel) and isinstance(effect, OffenderCheck):
            triton.store_offender(kernel, flag, offender, index)
        elif isinstance(kernel, TritonKernel):
            triton.set_flag(kernel, flag, value, index)
        else:
            _cpp_check(kernel, flag, value, self._offender or 1, is_float)

    def _load_flag(self, flags: str, slot: int) -> CSEVariable | str:
        if V.graph.get_numel(flags) == 1:  # This kernel may itself compute the flag.
            return self._inner.load(flags, sympy.S.Zero)
        return f"tl.load({_flag_address(flags, slot)})"


def _flag_address(flags: str, slot: int) -> str:
    return f"{V.kernel.args.input(flags)} + {_slot_argument(slot)}"


def _slot_argument(slot: int) -> str:
    """Returns an expression for the slot of a flag. It is an argument of the kernel, so that equal layers share one.

    Inductor specialises a kernel on an integer argument that is 1 or a multiple of 16, so the argument is ``2*slot +
    3``.
    """
    return f"(({V.kernel.args.seed_offset('flag_slot', 2 * slot + 3)} - 3) >> 1)"


def _cpp_check(kernel: Any, flag: str, failed: Any, offender: Any, is_float: bool) -> None:
    if isinstance(kernel, CppVecKernel) and failed.is_vec:
        # Any vector can have idle lanes, not only the last: a vector of bytes holds more elements than a loop's step.
        mask, live = f"decltype({failed})", kernel.index_to_str(kernel.num_elems)
        failed = f"{_ANY_LANE}({mask}::set({mask}::from(false), {failed}, {live}))"
        offender = f"{_FIRST_NONZERO_LANE}({offender})" if isinstance(offender, CSEVariable) else offender
    word = f"c10::bit_cast<int32_t>({offender})" if is_float else offender
    kernel.stores.writeline(f"if ({failed}) *const_cast<volatile int64_t*>({flag}) = {word};")
