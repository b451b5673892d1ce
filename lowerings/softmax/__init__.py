"""The softmax family: softmax, log-softmax, the safe softmax of SDPA's math backend, and their gradients."""

from inductor_ext.lowerings.softmax.family import FAMILY

__all__ = ["FAMILY"]
