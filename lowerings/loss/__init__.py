"""The loss family: cross entropy, and any other log-softmax whose result is only picked from or summed."""

from inductor_ext.lowerings.loss.family import FAMILY

__all__ = ["FAMILY"]
