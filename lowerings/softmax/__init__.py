"""The safe softmax family: the softmax of SDPA's math backend, which gives zeros for a row that is all -inf."""

from inductor_ext.lowerings.softmax.ops import FAMILY

__all__ = ["FAMILY"]
