"""How kernels are written and run."""
