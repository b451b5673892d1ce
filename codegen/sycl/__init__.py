"""A SYCL code generator for Inductor's loop-level IR, with the runtime that builds and launches its kernels."""
