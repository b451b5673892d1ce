"""Lowers ops whose windows can be folded one axis after the other: fixed pools, resizes and their gradients."""
