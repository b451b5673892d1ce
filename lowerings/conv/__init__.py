"""The conv1d family: depthwise and other narrow 1-d convolutions, with their gradients."""

from inductor_ext.lowerings.conv.ops import FAMILY

__all__ = ["FAMILY"]
