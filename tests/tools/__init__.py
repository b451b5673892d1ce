"""Tests of the reports, the FLOP counter, eager mode and the command line."""
