"""``enable``: gives our lowerings to programs that ask for stock Inductor."""

from inductor_ext._core.compat.adoption import ADOPTION
from inductor_ext._core.switches import Hold, Switch

_SWITCH = Switch("enable", ADOPTION.applied_to_all_threads)


def enable() -> Hold:
    """From this call on, every ``torch.compile`` that asks for Inductor gets this backend, on every thread.

    The caller's mode and options are kept. That lasts until the result is closed, or its ``with`` block ends. A
    function that was wrapped in the meantime keeps this backend, and one that was wrapped earlier goes back to stock.
    """
    return Hold(_SWITCH)
