"""A differential fuzzer: random programs around our ops, compiled and compared with eager. See docs/fuzzing.md."""
