"""Wraps the functions of torch and Triton that offer no hook, and keeps a list of every such patch.

A patch is a function that takes the stock function, followed by that function's arguments. Its docstring says what it
avoids, and its ``until`` says when it can go. The tests check that torch still calls each patch on the list.
"""

import contextlib
import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., Any])
# A class, a module or a dict, with the name or the key under which it holds a function.
Place = tuple[Any, Any]

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATCHES: dict[str, "Patch"] = {}


def _undecorated(function: Function) -> Function:
    return function


@dataclass(eq=False)
class Patch:
    name: str
    avoids: str
    until: str
    is_needed: bool = True  # It is false in a torch version that has nothing to patch.
    decorator: Decorator = _undecorated  # It is applied to the finished wrapper.
    calls: int = 0

    def __post_init__(self) -> None:
        PATCHES[self.name] = self

    def wrap(
        self, stock: Callable[..., Any], ours: Callable[..., Any], is_on: Callable[[], bool] = lambda: True
    ) -> Any:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_on():
                return stock(*args, **kwargs)
            self.calls += 1
            return ours(stock, *args, **kwargs)

        return self.decorator(wrapper)

    def put(
        self, place: Place, ours: Callable[..., Any], is_on: Callable[[], bool] = lambda: True
    ) -> Callable[[], Any]:
        """Wraps the function at ``place``, and returns a function that takes the wrapper off again."""
        owner, name = place
        if isinstance(owner, dict):
            stock = owner[name]
            owner[name] = self.wrap(stock, ours, is_on)
            return functools.partial(owner.__setitem__, name, stock)
        stock = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        undo: Any = (setattr, owner, name, stock) if name in vars(owner) else (delattr, owner, name)
        if isinstance(stock, (classmethod, staticmethod)):
            setattr(owner, name, type(stock)(self.wrap(stock.__func__, ours, is_on)))
        else:
            setattr(owner, name, self.wrap(stock, ours, is_on))
        return functools.partial(*undo)


class PatchSet(Generic[State]):
    """Patches that are switched on together.

    They are in place only while some thread is inside ``applied``, and they act only on such threads. So a stock
    compile that runs at the same time is not affected.
    """

    def __init__(self, name: str) -> None:
        self._members: list[tuple[Patch, Callable[..., Any], Callable[[], Iterable[Place]]]] = []
        self._state: ContextVar[State | None] = ContextVar(f"inductor_ext {name}", default=None)
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def wraps(
        self,
        *paths: str,
        until: str,
        places: Callable[[], Iterable[Place]] = tuple,
        is_needed: bool = True,
        decorator: Decorator = _undecorated,
    ) -> Callable[[Function], Function]:
        """Makes the decorated function a patch of the functions at the dotted ``paths`` and at ``places()``."""

        def all_places() -> list[Place]:
            named = [path.rsplit(".", 1) for path in paths]
            return [*((pkgutil.resolve_name(owner), name) for owner, name in named), *places()]

        def add(ours: Function) -> Function:
            patch = Patch(ours.__name__, inspect.getdoc(ours) or "", until, is_needed, decorator)
            if is_needed:
                self._members.append((patch, ours, all_places))
            return ours

        return add

    @property
    def is_applied(self) -> bool:
        """Whether this thread is inside ``applied``, with the patches switched on."""
        return self._state.get() is not None

    @property
    def state(self) -> State:
        """The value that this thread gave to ``applied``."""
        state = self._state.get()
        assert state is not None
        return state

    @contextlib.contextmanager
    def applied(self, state: State | None) -> Iterator[None]:
        """Switches the patches on for this thread, or off if ``state`` is None."""
        with self._lock:
            if not self._users:
                self._undo = self._put_all(lambda: self.is_applied)
            self._users += 1
        outer = self._state.set(state)
        try:
            yield
        finally:
            self._state.reset(outer)
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def apply_for_good(self) -> None:
        """Switches the patches on for every thread until the process ends. Further calls do nothing."""
        with self._lock:
            if not self._users:
                self._put_all(lambda: True)
                self._users = 1

    def applied_to_all_threads(self) -> contextlib.ExitStack:
        """Switches the patches on for every thread, until the result is closed."""
        return self._put_all(lambda: True)

    def _put_all(self, is_on: Callable[[], bool]) -> contextlib.ExitStack:
        """Puts every patch in place, or none if torch lacks one of the functions."""
        with contextlib.ExitStack() as undo:
            for patch, ours, places in self._members:
                for place in places():
                    undo.callback(patch.put(place, ours, is_on))
            return undo.pop_all()
