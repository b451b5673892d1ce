"""The Triton kernels of adaptive pooling and its gradients, and their launch plan."""
