"""The facts about an assert that its routes ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch._inductor import config, ir

from inductor_ext._core.settings import active_settings
from inductor_ext.codegen.asserts.text import Message
from inductor_ext.codegen.common.target import Target, target_of


def traps(target: Target) -> bool:
    """Whether a failure on ``target`` is a device assert. Otherwise the host reads a flag, and raises."""
    # A combo kernel takes its metadata from the config, and would be built without device asserts.
    keeps_asserts = config.assert_indirect_indexing or not config.combo_kernels
    # The C++ wrapper tries every kernel on random data while it compiles, and a trap would fire.
    can_trap = target.has_device_asserts and keeps_asserts and not config.triton.autotune_at_compile_time
    return can_trap and not active_settings.get().raises


@dataclass(frozen=True)
class Operands:
    """The example values of an assert, from which we tell whether ATen has to check it."""

    values: Sequence[Tensor]
    expected: Sequence[bool]


@dataclass(frozen=True)
class Assertion:
    """It holds if each element of ``values[i]`` has the truth value ``expected[i]``."""

    values: Sequence[ir.TensorBox]
    expected: Sequence[bool]
    message: Message

    @property
    def target(self) -> Target:
        return target_of(self.values[0])

    @property
    def traps(self) -> bool:
        return traps(self.target)

    @property
    def host_waits(self) -> bool:
        """Whether the host has to wait for a GPU in order to read the flag."""
        return not self.traps and not self.target.is_host

    @property
    def is_one_element(self) -> bool:
        return all(each.get_numel() == 1 for each in self.values)

    @property
    def failure(self) -> str:
        return "a device assert" if self.traps else "an exception"


class Offenders(Assertion):
    """It holds if every element of its one value is zero. A failure is harmless until the graph writes to an input."""
