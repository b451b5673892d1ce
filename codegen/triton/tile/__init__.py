"""The machinery of tile kernels, with which each family writes its own Triton and still fuses with its neighbours."""
