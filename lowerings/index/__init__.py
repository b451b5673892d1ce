"""The index family. It checks the indices and the probabilities that eager checks, and says which value is wrong."""

from inductor_ext.lowerings.index.ops import FAMILY

__all__ = ["FAMILY"]
