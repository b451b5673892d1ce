"""Asserts in two halves: a check raises a flag from inside any kernel, and a report turns flags into a failure."""
