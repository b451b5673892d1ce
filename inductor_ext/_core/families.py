"""Knows which family each op belongs to, so that errors and reports can name the word for ``ext.disable``."""

from collections.abc import Iterable

_FAMILY_OF_OP: dict[object, str] = {}


def register_ops(family: str, ops: Iterable[object]) -> None:
    _FAMILY_OF_OP.update(dict.fromkeys(ops, family))


def family_of(op: object) -> str | None:
    """Returns the name of the family that defines ``op`` or takes it over from ATen."""
    return _FAMILY_OF_OP.get(op)
