"""Who checks an assert, and why."""

from collections.abc import Sequence

from torch import Tensor
from torch._inductor import ir

from inductor_ext._core.decisions import Choice
from inductor_ext.codegen.asserts.text import Message
from inductor_ext.lowerings.asserts import portable
from inductor_ext.lowerings.asserts.cases import Assertion, Offenders, Operands
from inductor_ext.lowerings.common.routes import Route, RouteTable

ROUTES = RouteTable(
    {
        Operands: [
            Route(Choice.ATEN, "a meta tensor has no value to check", when=lambda case: case.values[0].is_meta),
            Route(
                Choice.ATEN,
                "the condition is complex, or is not known to have exactly one element",
                when=lambda case: not case.expected,
            ),
        ],
        Offenders: [
            Route(
                Choice.INDUCTOR_IR,
                "any kernel that reads the values can check them, and print the first offender with a device assert",
                when=lambda case: case.traps,
                lower=portable.with_trap_in_place,
            ),
            Route(
                Choice.INDUCTOR_IR,
                "any kernel that reads the values can check them; a failure is an exception",
                lower=portable.with_offender_in_flag,
            ),
        ],
        Assertion: [
            Route(
                Choice.INDUCTOR_IR,
                "the condition is reduced to a flag, since this target cannot check it inside another kernel;"
                " a failure is {case.failure}",
                when=lambda case: not case.target.has_fused_checks,
                lower=portable.with_own_flag,
            ),
            # If the host waits, shared flags let it read those of many asserts at once.
            Route(
                Choice.INDUCTOR_IR,
                "the condition is one element, which serves as the flag; a failure is {case.failure}",
                when=lambda case: case.is_one_element and not case.host_waits,
                lower=portable.with_own_flag,
            ),
            Route(
                Choice.INDUCTOR_IR,
                "any kernel that reads the operands of the condition can check them; a failure is {case.failure}",
                lower=portable.with_fused_checks,
            ),
        ],
    }
)


def why_aten(values: Sequence[Tensor], expected: Sequence[bool], text: str) -> str | None:
    return ROUTES.reason(Operands(values, expected))


def lower(values: Sequence[ir.TensorBox], expected: Sequence[bool], text: str) -> None:
    ROUTES.lower(Assertion(values, expected, Message.decoded([text])))
