"""Completes a generated shader with the definitions of ``prelude.wgsl`` that it uses."""

import functools
import re
from pathlib import Path

_DEFINED_NAME = re.compile(r"^(?:fn|struct|const|var<\w+>) (\w+)", re.MULTILINE)
_COMMENT = re.compile(r"//.*\n?")
_PLACEHOLDER = re.compile(r"(?<![^\W_])T\b")


@functools.cache
def _definitions() -> dict[str, str]:
    paragraphs = Path(__file__).with_suffix(".wgsl").read_text().split("\n\n")
    return {match[1]: _COMMENT.sub("", each) for each in paragraphs if (match := _DEFINED_NAME.search(each))}


@functools.cache
def _definition(name: str) -> str | None:
    """Returns the definition of ``name``. If there is only a generic one, the end of the name gives the type."""
    if name in _definitions():
        return _definitions()[name]
    stems = (each.removesuffix("T") for each in _definitions() if each.endswith("_T"))
    stem = next(filter(name.startswith, stems), None)
    return stem and _PLACEHOLDER.sub(name.removeprefix(stem), _definitions()[f"{stem}T"])


def linked(source: str) -> str:
    """Returns ``source`` with all that it needs. WGSL lets a definition follow its use."""
    parts, seen = [source], set()
    for part in parts:
        for name in dict.fromkeys(re.findall(r"\b[A-Za-z]\w+", _COMMENT.sub("", part))):
            if name not in seen and (definition := _definition(name)):
                seen.add(name)
                parts.append(definition)
    return "\n".join(parts)
