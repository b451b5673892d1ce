"""The pooling family: adaptive and fixed average and max pools of one to three dimensions, with their gradients."""

from inductor_ext.lowerings.pool.ops import FAMILY

__all__ = ["FAMILY"]
