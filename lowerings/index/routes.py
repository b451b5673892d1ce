"""Says when an operand is left to the checks of stock and ATen, and why."""

from dataclasses import dataclass

from torch._inductor import config

from inductor_ext._core.decisions import Choice
from inductor_ext._core.settings import active_settings
from inductor_ext.codegen.common.target import Target
from inductor_ext.lowerings.asserts.cases import traps
from inductor_ext.lowerings.common.routes import Route, RouteTable


@dataclass(frozen=True)
class Operand:
    target: Target  # It compiles the op that takes the operand.
    is_proved_valid: bool
    is_library_call: bool
    is_in_kernel_function: bool  # Whether it is in a function such as FlexAttention's ``score_mod``.

    @property
    def must_not_wait(self) -> bool:
        """Whether the host may not wait for a GPU, because stock does not and the user has not asked for it."""
        return self.target.has_tile_kernels and not active_settings.get().raises

    @property
    def can_trap(self) -> bool:
        """Whether a kernel may hold our trap. The benchmark options time kernels on random data, and it would fire."""
        return traps(self.target) and not (config.benchmark_fusion or config.benchmark_combo_kernel)


# An operand to which none of these applies gets our check.
ROUTES = RouteTable(
    {
        Operand: [
            Route(Choice.STOCK, "the ops that compute it keep it in range", when=lambda case: case.is_proved_valid),
            Route(Choice.STOCK, "assert_indirect_indexing is off", when=lambda _: not config.assert_indirect_indexing),
            Route(
                Choice.STOCK,
                "it is in a function that becomes part of one of stock's kernels",
                when=lambda case: case.is_in_kernel_function,
            ),
            Route(
                Choice.STOCK,
                "this target cannot check values inside its kernels",
                when=lambda case: not case.target.has_fused_checks,
            ),
            Route(
                Choice.STOCK,
                "ATen's kernel has a device assert of its own; ext.asserts=raise puts our check before it",
                when=lambda case: case.must_not_wait and case.is_library_call,
            ),
            Route(
                Choice.STOCK,
                "our trap cannot work with these options, and an exception costs a sync; ext.asserts=raise accepts it",
                when=lambda case: case.must_not_wait and not case.can_trap,
            ),
        ]
    }
)
