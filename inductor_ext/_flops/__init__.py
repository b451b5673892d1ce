"""What ops cost: formulas over shapes, the counter that applies them to a run, and the reader of profiler traces."""
