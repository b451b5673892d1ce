"""Helpers that the tests share. They hold no tests."""
