"""What all code generators share: the description of a target, the geometry of windows, and index arithmetic."""
