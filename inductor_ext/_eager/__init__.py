"""Eager mode, which runs our kernels in place of ATen's in code that is not compiled."""
