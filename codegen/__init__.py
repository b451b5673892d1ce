"""The code that writes kernels in Triton, C++ and SYCL, and that builds and launches the SYCL ones."""
