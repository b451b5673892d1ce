"""The assert family. ATen's op carries an assert as far as the post-grad graph, and our op from there on."""

from inductor_ext.lowerings.asserts.ops import FAMILY

__all__ = ["FAMILY"]
