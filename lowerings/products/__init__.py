"""Matrix products, dense convolutions and SDPA for a target that cannot call a library. They belong to no family."""
