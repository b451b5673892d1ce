"""What each op means, as Inductor IR or a choice of kernel."""

from inductor_ext.lowerings import asserts, conv, pool, softmax
from inductor_ext.lowerings.family import Family

FAMILIES: dict[str, Family] = {
    "pool": pool.FAMILY,
    "softmax": softmax.FAMILY,
    "conv1d": conv.FAMILY,
    "assert": asserts.FAMILY,
}


def family_of(op: object) -> str | None:
    """The name of the family that has ``op``, or takes it from ATen."""
    for name, family in FAMILIES.items():
        if op in (*family.ops, *family.helper_ops, *family.decompositions):
            return name
    return None
