"""Our kernels in the place of ATen's, for code that is not compiled."""
