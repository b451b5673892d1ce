"""The op families. Each folder says which ATen ops a family takes over, and what each of them is lowered to."""

from inductor_ext._core.families import register_ops
from inductor_ext.lowerings import asserts, attention, conv, depthwise, index, loss, pool, resize, softmax
from inductor_ext.lowerings.common.family import Family

# The keys are the words of ``ext.disable``.
FAMILIES: dict[str, Family] = {
    "index": index.FAMILY,  # It comes first, so that the others never meet its marks.
    "pool": pool.FAMILY,
    "resize": resize.FAMILY,
    "attention": attention.FAMILY,  # This family and the next get the first pick of the softmaxes.
    "loss": loss.FAMILY,
    "softmax": softmax.FAMILY,
    "conv1d": conv.FAMILY,
    "depthwise": depthwise.FAMILY,
    "assert": asserts.FAMILY,
}

for _name, _family in FAMILIES.items():
    register_ops(_name, [*_family.ops, *_family.helper_ops, *_family.decompositions])
