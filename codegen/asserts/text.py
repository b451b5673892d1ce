"""Holds the messages of asserts, and escapes them so that they stay text wherever generated code puts them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

import sympy

FLOAT_DIGITS = 8  # With these digits, a float32 just above 1 does not print as 1, and 1.8 still prints as 1.8.

# Inductor pastes kernels into string literals and graph nodes into comments, and replaces words such as KERNEL_NAME.
_MEANINGFUL = re.compile(r"[^\w .,:;/()\[\]=!+-]|(?<=[A-Z])_", re.ASCII)


def inert(message: str) -> str:
    """Escapes each character of ``message`` that means something to a code generator. ``unquote`` undoes that."""
    return _MEANINGFUL.sub(lambda match: quote(match[0], safe="").replace("_", "%5F"), message)


def cpp_literal(message: str) -> str:
    escaped = _MEANINGFUL.sub(lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()), message)
    return f'"{escaped}"'


@dataclass(frozen=True)
class Message:
    """The text of a failure. If it shows an offending element, that element and then the ``sizes`` go between texts."""

    texts: Sequence[str]
    sizes: Sequence[sympy.Expr] = ()
    shows_float: bool = False  # Whether the element is a float32, and not an int64.

    @classmethod
    def decoded(cls, texts: Sequence[str], sizes: Sequence[sympy.Expr] = (), shows_float: bool = False) -> "Message":
        """Undoes ``inert``, and writes out the sizes that are known. A NUL stays escaped, since it ends text in C."""
        plain = [unquote(text).replace("\0", "\\0") for text in texts]
        pieces, symbolic = plain[:2], []
        for size, text in zip(map(sympy.sympify, sizes), plain[2:], strict=True):
            if size.is_number:
                pieces[-1] += f"{size}{text}"
            else:
                symbolic.append(size)
                pieces.append(text)
        return cls(pieces, symbolic, shows_float)

    @property
    def without_numbers(self) -> str:
        return "?".join(self.texts)

    def template(self, integer: str) -> str:
        """Returns a format for ``printf`` or Python's ``%``, in which ``integer`` stands for each int64."""
        fields = [f"%.{FLOAT_DIGITS}g" if self.shows_float else integer, *[integer] * len(self.sizes)]
        first, *others = (text.replace("%", "%%") for text in self.texts)
        return first + "".join(field + text for field, text in zip(fields, others))
