"""Every patch of torch's and Triton's internals, and the differences between the supported torch versions."""
