"""The IR nodes of an assert."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V, ops

from inductor_ext.codegen.asserts import host
from inductor_ext.codegen.asserts.text import Message
from inductor_ext.codegen.common.operations import register

# A flag is zero until its assert fails. Then it holds 1, an offending integer, or the bits of an offending float32.
FLAG_DTYPE = torch.int64
OFFENDER = "offender"  # It marks the op through which a node's body hands the offending element to ``emit.py``.

Loader = Callable[[Sequence[sympy.Expr]], Any]


class KernelEffect(ir.ComputedBuffer):
    """A pointwise node that stores nothing. In place of its store, ``emit.py`` writes its effect."""

    flags: str | None = None
    offender_dtype = torch.bool  # A message shows no offending element of this type.

    def __init__(self, device: torch.device, size: Sequence[sympy.Expr], failed: Loader) -> None:
        data = ir.Pointwise(device=device, dtype=torch.bool, inner_fn=failed, ranges=list(size))
        super().__init__(name=None, layout=ir.FlexibleLayout(device, torch.bool, size), data=data)
        register(self)


class FlagEffect(KernelEffect):
    """An effect that sets or reads ``flags[slot]``."""

    flags: str

    def __init__(self, flags: ir.TensorBox, slot: int, size: Sequence[sympy.Expr], failed: Loader) -> None:
        self.flags = flags.get_name()
        self.slot = slot

        def body(index: Sequence[sympy.Expr]) -> Any:
            # The load makes the node depend on the flags. The op tells the scheduler that the node has a side effect.
            ops.device_assert_async(ops.load(self.flags, sympy.Integer(slot)), "")
            return failed(index)

        super().__init__(flags.get_device_or_error(), size, body)


class Check(FlagEffect):
    """Sets ``flags[slot]`` if any element fails. The order in which checks run does not matter, so they fuse freely."""


class OffenderCheck(Check):
    """A check that fails for each nonzero element of ``offenders``, and leaves one such element in its flag."""

    def __init__(self, flags: ir.TensorBox, slot: int, offenders: ir.TensorBox) -> None:
        self.offender_dtype = offenders.get_dtype()
        super().__init__(flags, slot, offenders.get_size(), _nonzero(offenders))


class OffenderTrap(KernelEffect):
    """Stops the GPU where it meets a nonzero element of ``offenders``. It needs no flag, and so no further kernel."""

    def __init__(self, offenders: ir.TensorBox, message: Message) -> None:
        self.offender_dtype = offenders.get_dtype()
        self.message = message
        super().__init__(offenders.get_device_or_error(), offenders.get_size(), _nonzero(offenders))


def _nonzero(offenders: ir.TensorBox) -> Loader:
    load, dtype = offenders.make_loader(), offenders.get_dtype()
    shown = torch.float32 if dtype.is_floating_point else FLAG_DTYPE

    def failed(index: Sequence[sympy.Expr]) -> Any:
        element = load(index)
        ops.device_assert_async(element if dtype == shown else ops.to_dtype(element, shown, src_dtype=dtype), OFFENDER)
        return ops.ne(element, ops.constant(0, dtype))

    return load if dtype == torch.bool else failed


class WritesChecks(abc.ABC):
    """A kernel of one of our own code generators, which knows how to write a check in its language."""

    @abc.abstractmethod
    def set_flag_if(self, failed: Any, flags: str, slot: str, offender: Any, is_float: bool) -> None:
        """Writes code that stores ``offender``, or a float's bits, in ``flags[slot]`` where ``failed`` is true."""


class Report:
    """Fails with the message of the first of its flags that is set."""

    flags: str
    messages: dict[int, Message]
    # Whether it must come before each node that may fault. Otherwise only writes that outlast the call wait for it.
    is_urgent = True


class Trap(FlagEffect, Report):
    """Reports through a device assert, which stops the GPU."""

    def __init__(self, flags: ir.TensorBox, slot: int, message: Message) -> None:
        super().__init__(flags, slot, [], lambda index: ops.constant(False, torch.bool))
        self.messages = {slot: message}


class HostEffect(ir.ExternKernel):
    """A node that runs in the generated wrapper, outside any kernel, and has no result."""

    def __init__(self, inputs: Sequence[ir.IRNode]) -> None:
        layout = ir.NoneLayout(device=inputs[0].get_device())
        super().__init__(None, layout, self.unwrap_storage([self.realize_input(each) for each in inputs]))
        register(self)

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        if not V.graph.cpp_wrapper:
            wrapper.writeline(f"{self.get_name()} = None")  # The wrapper may delete the node by its name.


class KeepAlive(HostEffect):
    """A dummy consumer of its inputs, so that dead-code elimination keeps whatever computes them."""


class Raise(HostEffect, Report):
    """Reports through an exception. On a GPU, the host first has to wait for the flags."""

    def __init__(self, flags: ir.TensorBox, slot: int, message: Message, is_urgent: bool) -> None:
        super().__init__([flags])
        self.flags = flags.get_name()
        self.messages = {slot: message}
        self.is_urgent = is_urgent

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        write = host.raise_in_cpp if V.graph.cpp_wrapper else host.raise_in_python
        write(wrapper, self.get_name(), self.inputs[0], self.messages)
