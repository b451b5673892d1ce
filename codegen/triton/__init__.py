"""Tile kernels: Triton that we write ourselves, for ops where Inductor's own kernels are far slower than a copy."""
