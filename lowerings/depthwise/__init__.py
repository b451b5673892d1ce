"""The depthwise family: conv2d and conv3d in which each filter reads one channel, with their gradients."""

from inductor_ext.lowerings.depthwise.ops import FAMILY

__all__ = ["FAMILY"]
