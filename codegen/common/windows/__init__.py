"""Which inputs an output reads along one axis, and with which weights. ``protocol`` says what every kind provides."""

from inductor_ext.codegen.common.windows.adaptive import Axis
from inductor_ext.codegen.common.windows.filters import Filter
from inductor_ext.codegen.common.windows.protocol import Period, Tap, Window

__all__ = ["Axis", "Filter", "Period", "Tap", "Window"]
