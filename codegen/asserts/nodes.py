"""The IR nodes of an assert."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V, ops

from inductor_ext.codegen.asserts.text import cpp_literal
from inductor_ext.codegen.common.operations import register

FLAG_DTYPE = torch.int32


class KernelEffect(ir.ComputedBuffer):
    """A pointwise node that stores nothing. In place of its store, ``emit.py`` writes its effect."""

    def __init__(self, flags: ir.TensorBox, slot: int, size: Sequence[sympy.Expr], failed: Callable[..., Any]) -> None:
        self.flags = flags.get_name()
        self.slot = slot

        def body(index: Sequence[sympy.Expr]) -> Any:
            # The load makes the node depend on the flags. The op tells the scheduler that the node has a side effect.
            ops.device_assert_async(ops.load(self.flags, sympy.Integer(slot)), "")
            return failed(index)

        device = flags.get_device_or_error()
        data = ir.Pointwise(device=device, dtype=torch.bool, inner_fn=body, ranges=list(size))
        super().__init__(name=None, layout=ir.FlexibleLayout(device, torch.bool, size), data=data)
        register(self)


class Check(KernelEffect):
    """Sets ``flags[slot]`` if any element fails. The order in which checks run does not matter, so they fuse freely."""


class WritesChecks(abc.ABC):
    """A kernel of one of our own code generators, which knows how to write a check in its language."""

    @abc.abstractmethod
    def set_flag_if(self, failed: Any, flag: str) -> None:
        """Writes code that sets the flag at the address ``flag`` wherever ``failed`` is true."""


class Report:
    """Fails with the message of the first of its flags that is set."""

    flags: str
    messages: dict[int, str]


class Trap(KernelEffect, Report):
    """Reports through a device assert, which stops the GPU."""

    def __init__(self, flags: ir.TensorBox, slot: int, message: str) -> None:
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

    def __init__(self, flags: ir.TensorBox, slot: int, message: str) -> None:
        super().__init__([flags])
        self.flags = flags.get_name()
        self.messages = {slot: message}

    def codegen(self, wrapper: Any) -> None:
        name, flags = self.get_name(), self.inputs[0].codegen_reference()  # type: ignore[union-attr]
        if not V.graph.cpp_wrapper:
            wrapper.writeline(f"{name} = {flags}.tolist()")
            for slot, message in self.messages.items():
                wrapper.writeline(f"if {name}[{slot}]: raise RuntimeError({message!a})")
            return
        for slot, message in self.messages.items():
            flag = wrapper.codegen_reinterpret_view(self.inputs[0], [], [], sympy.Integer(slot), wrapper.writeline)
            wrapper.writeline(f"auto {name}_flag{slot} = {flag};")
            wrapper.codegen_tensor_item(FLAG_DTYPE, f"{name}_flag{slot}", f"{name}_failed{slot}")
            wrapper.writeline(f"if ({name}_failed{slot}) throw std::runtime_error({cpp_literal(message)});")
