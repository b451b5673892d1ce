"""The code that writes kernels in Triton, C++, SYCL and WGSL, and that builds and launches those of the last two."""
