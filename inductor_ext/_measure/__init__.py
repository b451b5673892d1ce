"""The code that times a call and measures its error, for the reports, the benchmark and the examples."""
