"""Tests of the kernels that we generate, of their fusion and of their builds."""
