"""An out-of-tree Inductor backend: ``torch.compile(model, backend="inductor_ext")``.

Only the names in ``__all__`` are public. Every submodule is internal.
"""

from inductor_ext._errors import SettingsError, SyclError

__all__ = ["SettingsError", "SyclError"]
