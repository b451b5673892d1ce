"""Times eager, stock Inductor and inductor-ext against a plain copy. Run ``inductor-ext bench --help``."""
