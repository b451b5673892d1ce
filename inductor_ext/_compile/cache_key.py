"""Our part of the keys of the compile caches. It changes with everything that changes the code that we generate."""

import functools
import hashlib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from inductor_ext._core.settings import Settings
from inductor_ext.codegen.vulkan.device import limits_for

_PACKAGE = Path(__file__).parent.parent


def pass_key(settings: Settings, user_passes: Sequence[Any]) -> Any:
    """Returns the ``uuid()`` of a pass of ours, which Inductor puts into the keys of its caches."""
    user_keys = [each.uuid() if hasattr(each, "uuid") else None for each in user_passes]
    if not all(user_keys):
        return None  # As with stock, a pass that has no key turns the caches off.
    # C++ loops step by the width of the CPU's vectors. Stock's key leaves that out, and a narrower CPU skips elements.
    machine = torch.backends.cpu.get_cpu_capability(), settings.target == "vulkan" and repr(limits_for(settings.device))
    return source_digest(), repr(settings), *machine, *user_keys


def precompile_key(passes: Iterable[Any], inductor_options: Mapping[str, Any]) -> str:
    """Returns the key for Dynamo's precompile cache, which covers the keys of our passes and the options in use."""
    keys = [each.uuid() for each in passes]
    if not all(keys):  # A user's pass has no uuid(), so no other process may load what this one saves.
        return uuid.uuid4().hex
    options = {name: value.uuid() if hasattr(value, "uuid") else value for name, value in inductor_options.items()}
    return hashlib.sha256(repr((keys, sorted(options.items()))).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Hashes every file that we ship, so that no cache entry outlives an edit or an upgrade."""
    digest = hashlib.sha256()
    for file in _shipped_files(_PACKAGE):
        digest.update(file.relative_to(_PACKAGE).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def _shipped_files(package: Path) -> Iterator[Path]:
    """Yields what ``setup.py`` ships: each visible file of the package and of its subpackages, whatever its suffix."""
    for path in sorted(package.glob("[!.]*")):
        if path.is_file():
            yield path
        elif (path / "__init__.py").exists():
            yield from _shipped_files(path)
