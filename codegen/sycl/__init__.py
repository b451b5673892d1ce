"""A SYCL code generator for Inductor's loop-level IR, and what builds and launches its kernels."""
