"""C++ kernels that are written by hand, for loops that Inductor's generator cannot express."""
