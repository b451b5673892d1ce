"""The resize family: ``F.interpolate`` in its nearest, linear and cubic modes, with its gradients."""

from inductor_ext.lowerings.resize.ops import FAMILY

__all__ = ["FAMILY"]
