"""The attention family: a softmax between two matrix products, which becomes one kernel that stores no scores."""

from inductor_ext.lowerings.attention.family import FAMILY

__all__ = ["FAMILY"]
