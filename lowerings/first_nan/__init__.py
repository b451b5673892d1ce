"""``ext.check``: finds the first op of a program whose result holds a NaN, or with ``finite`` an infinity."""
