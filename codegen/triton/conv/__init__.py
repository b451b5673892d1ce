"""The Triton kernels of conv1d and its weight gradient, and their launch plans."""
