"""Tells users which op of ours a failed compile is about, where it is in their code, and how to get round it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx
from torch._inductor.exc import InductorError

from inductor_ext._core.errors import TargetError
from inductor_ext._core.families import family_of
from inductor_ext._core.nodes import is_ours

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*\n?(?!\s*File ")(.*)', re.MULTILINE)
_TORCH, _OUR_FRAMES = Path(torch.__file__).parent, Path(__file__).parent.parent
_VARIABLE = "INDUCTOR_EXT_DISABLE"
_MOST_SUSPECTS = 10


class LoweringError(RuntimeError):
    """A fault in inductor-ext itself."""


def users_line(stack_trace: str) -> tuple[str | None, int | None, str | None]:
    """Returns the file, line and code of the innermost frame outside torch, or else of the innermost frame of all."""
    frames = [each for each in _FRAME.findall(stack_trace) if not Path(each[0]).is_relative_to(_OUR_FRAMES)]
    outside = [each for each in frames if not Path(each[0]).is_relative_to(_TORCH)]
    if not frames:
        return None, None, None
    file, line, code = (outside or frames)[-1]
    return file, int(line), code.strip()


def users_place(stack_trace: str | None) -> str:
    """Returns ``users_line`` as ``file:line``, or an empty string if there is no frame."""
    file, line, _ = users_line(stack_trace or "")
    return f"{file}:{line}" if file else ""


def _described(op: object, stack_trace: str | None) -> str:
    place = f" at {place}" if (place := users_place(stack_trace)) else ""
    return f"{str(op).removesuffix('.default')}{place}, which {_VARIABLE}={family_of(op) or 'all'} leaves to stock"


@contextlib.contextmanager
def blaming(op: object, stack_trace: str | None) -> Iterator[None]:
    """Names ``op`` and the user's line in any error from the block, in which our code works on that op."""
    try:
        yield
    except (LoweringError, TargetError):
        raise
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
        raise LoweringError(f"inductor-ext could not compile {_described(op, stack_trace)}. {fault}") from error


@contextlib.contextmanager
def listing_suspects(graph: fx.Graph) -> Iterator[None]:
    """Lists our ops in any error from a whole compile, since a fault in scheduling or building belongs to no one op."""
    try:
        yield
    except InductorError as error:
        ours = [node for node in graph.nodes if is_ours(node)]
        if ours and _VARIABLE not in str(error) and not isinstance(error.inner_exception, TargetError):
            suspects = list(dict.fromkeys(_described(node.target, node.stack_trace) for node in ours))
            lines = [
                str(error),
                "The cause may be one of inductor-ext's ops in this graph:",
                *suspects[:_MOST_SUSPECTS],
            ]
            error.args = ("\n".join(lines),)
        raise
