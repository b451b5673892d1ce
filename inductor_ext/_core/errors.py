"""The exceptions that users may catch."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

# This list is not in ``compat``, because that folder imports the internals whose absence this module reports.
_TESTED_TORCH = ("2.11", "2.13", "2.14", "2.16")
_OF_A_CHANGED_HOOK = (ImportError, ModuleNotFoundError, AttributeError, TypeError)


class SettingsError(ValueError):
    """An option or environment variable of inductor-ext has an invalid name or value."""


class TargetError(RuntimeError):
    """A target that the user chose cannot work on this machine, which is no fault in the graph or in inductor-ext."""


class SyclError(TargetError):
    """The SYCL target lacks a tool or a device, or one of them reported an error."""


class VulkanError(TargetError):
    """The Vulkan target lacks its package, the loader or a device, or the device reported an error."""


class _UntestedTorch(RuntimeError):
    pass


@contextlib.contextmanager
def naming_untested_torch() -> Iterator[None]:
    """Adds the likely cause and the cure to an error that looks like a changed internal of an untested torch."""
    try:
        yield
    except Exception as error:
        cause, version = getattr(error, "inner_exception", error), metadata.version("torch")
        is_tested = ".".join(version.split(".")[:2]) in _TESTED_TORCH
        is_about_a_hook = any(kind.__name__ in f"{type(cause).__name__}: {cause}" for kind in _OF_A_CHANGED_HOOK)
        if is_tested or not is_about_a_hook or isinstance(error, _UntestedTorch):
            raise
        raise _UntestedTorch(
            f"inductor-ext has not been tested with torch {version}, in which a hook that it needs may be missing or"
            f' changed. Install torch {" or ".join(_TESTED_TORCH)}, or use backend="inductor". The fault: {cause}'
        ) from error
