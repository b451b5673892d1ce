"""Escapes users' messages, so that they stay text wherever generated code puts them."""

import re
from urllib.parse import quote

# Inductor pastes kernels into string literals and graph nodes into comments, and replaces words such as KERNEL_NAME.
_MEANINGFUL = re.compile(r"[^\w .,:;/()\[\]=!+-]|(?<=[A-Z])_", re.ASCII)


def inert(message: str) -> str:
    """Escapes each character of ``message`` that means something to a code generator. ``unquote`` undoes that."""
    return _MEANINGFUL.sub(lambda match: quote(match[0], safe="").replace("_", "%5F"), message)


def cpp_literal(message: str) -> str:
    escaped = _MEANINGFUL.sub(lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()), message)
    return f'"{escaped}"'
