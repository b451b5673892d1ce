"""Times eager, stock Inductor and inductor-ext against a plain copy. Run ``python -m benchmarks --help``."""
