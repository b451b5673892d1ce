"""The code of an assert, in two halves. A *check* sets a flag from inside any kernel, and a *report* fails on it."""
