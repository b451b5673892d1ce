"""Tests of the backend as a whole: its settings, its caches, its packages and its patches of torch."""
