"""Tests of single functions and classes, which mostly compile nothing."""
