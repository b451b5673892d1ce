"""Triton kernels whose tiles and loops we shape ourselves, where Inductor IR stays far from the memory floor."""
