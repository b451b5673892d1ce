"""The Triton kernels of attention and its gradients, and their launch plans."""
