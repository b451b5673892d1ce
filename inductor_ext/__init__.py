"""An out-of-tree Inductor backend: ``torch.compile(model, backend="inductor_ext")``.

Only the names in ``__all__`` are public. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from inductor_ext._core.errors import SettingsError, SyclError, VulkanError
from inductor_ext._core.errors import naming_untested_torch as _naming_untested_torch

if TYPE_CHECKING:
    from inductor_ext._compile.export import aoti_compile_and_package
    from inductor_ext._eager.routing import eager_kernels
    from inductor_ext._enable import enable
    from inductor_ext._flops.counter import FlopCounter
    from inductor_ext._reports.compare import compare
    from inductor_ext._reports.explain import explain
    from inductor_ext._reports.snapshot import generated_code

__all__ = [
    "FlopCounter",
    "SettingsError",
    "SyclError",
    "VulkanError",
    "aoti_compile_and_package",
    "compare",
    "eager_kernels",
    "enable",
    "explain",
    "generated_code",
]

# These are imported at their first use, so that generated code and the backend load none of them.
_MODULES = {
    "FlopCounter": "_flops.counter",
    "aoti_compile_and_package": "_compile.export",
    "compare": "_reports.compare",
    "eager_kernels": "_eager.routing",
    "enable": "_enable",
    "explain": "_reports.explain",
    "generated_code": "_reports.snapshot",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _naming_untested_torch():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
