"""Changes to the whole process that last for as long as some caller wants them, such as that of ``enable()``."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class Switch:
    """Keeps a change in place while at least one ``Hold`` on it is open.

    ``change`` returns a context manager, which makes the change and undoes it. ``name`` is the public function that
    asks for the change, for use in error messages.
    """

    def __init__(self, name: str, change: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self.name = name
        self._change = change
        self._undo = contextlib.ExitStack()
        self._holds = 0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            if not self._holds:
                self._undo.enter_context(self._change())
            self._holds += 1

    def release(self) -> None:
        with self._lock:
            self._holds -= 1
            if not self._holds:
                self._undo.close()


class Hold:
    """Keeps a switch on until it is closed or its ``with`` block ends, even if it is garbage-collected."""

    def __init__(self, switch: Switch) -> None:
        switch.acquire()
        self._switch = switch
        self._is_open = True

    def close(self) -> None:
        """Undoes the change, unless another hold on it is still open."""
        was_open, self._is_open = self._is_open, False
        if was_open:
            self._switch.release()

    def __enter__(self) -> "Hold":
        if not self._is_open:
            raise RuntimeError(f"this {self._switch.name}() has been closed; call it again for each with block")
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
