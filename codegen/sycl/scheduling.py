"""Takes over, in one scheduler, the nodes that can be SYCL kernels."""

from collections.abc import Sequence

import torch
from torch._inductor.scheduler import SchedulerNode

from inductor_ext._core.compat import reference_machine
from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.clike.scheduling import CLikeScheduling
from inductor_ext.codegen.common.target import SyclTarget, target_of
from inductor_ext.codegen.sycl import toolchain
from inductor_ext.codegen.sycl.dialect import SYCL
from inductor_ext.codegen.sycl.kernel import SyclKernel


class SyclScheduling(CLikeScheduling):
    dialect, choice, prefix = SYCL, Choice.SYCL, "sycl"

    @classmethod
    def why_not(cls, node: SchedulerNode, device: torch.device) -> str | None:
        if not isinstance(target_of(device), SyclTarget):
            return "SYCL runs on CPU and XPU tensors only"
        reason = super().why_not(node, device)
        # A missing tool is reported at compile time, and not at the first launch.
        if not reason and not reference_machine.is_in_use():
            toolchain.cpu_queue() if device.type == "cpu" else toolchain.host()
        return reason

    def preamble(self) -> str:
        return "from inductor_ext.codegen.sycl.runtime import Program\nsycl_program = Program()"

    def kernel_of(self, nodes: Sequence[SchedulerNode], device: torch.device) -> SyclKernel:
        return SyclKernel(nodes, device)
