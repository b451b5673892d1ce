"""Reads a profiler trace, and adds up its time, FLOPs and bytes by op."""
