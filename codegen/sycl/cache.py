"""Keeps built files on disk, beside Inductor's own. Each file ends with a digest of itself, which reveals damage."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from torch._inductor.runtime.cache_dir_utils import cache_dir

from inductor_ext._core.decisions import log

_DIGEST_BYTES = hashlib.sha256().digest_size


def entry(*inputs: str) -> Path:
    """Returns the path, without a suffix, of whatever is built from ``inputs``."""
    folder = Path(cache_dir(), "inductor_ext_sycl")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def read_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Returns the content at ``path``, and builds it if needed. If several processes miss at once, only one builds."""
    if (content := _read(path)) is not None:
        return content
    with FileLock(path.with_suffix(".lock")):
        if (content := _read(path)) is None:
            log.info("%s is %s, so it is built", path, "damaged" if path.exists() else "not cached")
            content = build()
            draft = path.with_suffix(".part")
            draft.write_bytes(content + _digest(path, content))
            os.replace(draft, path)
    return content


def _read(path: Path) -> bytes | None:
    stored = path.read_bytes() if path.exists() else b""
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if digest == _digest(path, content) else None


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
