"""Tests that compare each op and its neighbours with eager."""
