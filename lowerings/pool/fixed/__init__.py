"""Pools with a fixed window and stride: ``avg_pool`` and ``max_pool``, with their gradients."""
