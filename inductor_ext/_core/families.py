"""Knows which family each op belongs to, so that errors and reports can name the word for ``ext.disable``."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

_FAMILY_OF_OP: dict[object, str] = {}
_claimant: ContextVar[str | None] = ContextVar("inductor_ext claimant", default=None)


def register_ops(family: str, ops: Iterable[object]) -> None:
    _FAMILY_OF_OP.update(dict.fromkeys(ops, family))


@contextlib.contextmanager
def claimed_by(family: str) -> Iterator[None]:
    """Says whose call of an ATen op the block handles, because two families may share an op such as ``convolution``."""
    outer = _claimant.set(family)
    try:
        yield
    finally:
        _claimant.reset(outer)


def family_of(op: object) -> str | None:
    """Returns the name of the family that defines ``op`` or takes it over from ATen."""
    return _claimant.get() or _FAMILY_OF_OP.get(op)
