"""The row kernel, which serves the softmaxes, cross entropy and their gradients: its walk, arithmetic and plan."""
