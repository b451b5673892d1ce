"""Streams the events out of a Chrome trace."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

import ijson

_NOT_A_TRACE = "it is not a trace from torch.profiler's export_chrome_trace"


class TraceError(ValueError):
    """The file cannot be read as a trace. The message says why."""


class _Utf8:
    """Gives the parser UTF-8 with no byte-order mark. It replaces the invalid bytes that the profiler may write."""

    def __init__(self, stream: Any) -> None:
        self._text = codecs.getreader(json.detect_encoding(stream.peek(4)[:4]))(stream, "replace")
        self._start = self._text.read(4096).lstrip()
        self.first_character = self._start[:1]
        self.is_exhausted = False

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        text, self._start = self._start or self._text.read(size), ""
        self.is_exhausted = not text
        return text.encode()


def events(file: io.BufferedReader) -> Iterator[Any]:
    """Yields the trace's events. Fractions are ``Decimal``s, since a float would round a timestamp's nanoseconds."""
    try:
        text = _Utf8(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
        if text.first_character not in ("{", "["):
            raise TraceError(f"it holds no JSON object, so {_NOT_A_TRACE}" if text.first_character else "it is empty")
        found = False
        for event in ijson.items(text, "traceEvents.item" if text.first_character == "{" else "item"):
            found |= isinstance(event, dict) and "ph" in event
            yield event
    except EOFError:
        raise TraceError("it is cut off: the gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"its gzip stream is damaged ({error})") from None
    except ijson.JSONError as error:
        if text.is_exhausted:
            raise TraceError("it is cut off: the JSON ends early. Was it still being written?") from None
        (message,) = error.args  # The parser's message is bytes if it quotes a part of a character.
        message = message.decode(errors="replace") if isinstance(message, bytes) else message
        raise TraceError(f"it is not valid JSON ({message.splitlines()[0]})") from None
    if not found:
        raise TraceError(f"it is JSON with no traceEvents, so {_NOT_A_TRACE}")
