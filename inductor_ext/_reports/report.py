"""The base of all reports, which are plain data, print as tables, and save as JSON."""

import abc
import dataclasses
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import torch
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

FORMAT_VERSION = 1
_PIPED_WIDTH = 160


class Report(abc.ABC):
    """Each subclass is a dataclass, and its fields are what ``save`` writes."""

    kind: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "torch": str(torch.__version__),
            "inductor_ext": metadata.version("inductor-ext"),
            **dataclasses.asdict(self),  # type: ignore[call-overload]
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")

    @abc.abstractmethod
    def _parts(self, width: int) -> Iterator[RenderableType]:
        """Yields what is printed, for a screen of ``width`` columns."""

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        return self._parts(options.max_width)

    def __repr__(self) -> str:
        text = io.StringIO()
        console(file=text, force_jupyter=False, force_terminal=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def console(**settings: Any) -> Console:
    return Console(width=shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns, **settings)


def plain(text: str) -> Text:
    """Makes users' text safe to print: it is never read as markup, and its control characters are escaped."""
    return Text("".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text))


def one_line(text: str, longest: int) -> str:
    """Escapes the line breaks in a name, and cuts it so that it prints in at most ``longest`` characters."""
    line = plain(text).plain.replace("\n", "\\n")
    return line if len(line) <= longest else line[: longest - 3] + "..."


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Lists the first ``most`` names, and counts the others."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Builds a table. The columns after the first ``text_columns`` hold numbers, and are aligned to the right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(headings):
        result.add_column(plain(heading), justify="left" if position < text_columns else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def number(value: float | None, unit: float = 1) -> str:
    """Formats ``value / unit`` with three significant digits, or with all the digits before the point."""
    if value is None:
        return "-"
    return f"{value / unit:,.0f}" if value >= 100 * unit else f"{value / unit:.3g}"
