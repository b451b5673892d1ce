"""Counts FLOPs: the formula of each op, and the counter that applies the formulas to a run."""
