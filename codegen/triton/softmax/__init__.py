"""The Triton kernels of safe softmax, and their launch plan."""
