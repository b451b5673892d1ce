"""Keeps our entries in Dynamo's precompile cache apart from those of other backends and other settings.

With ``torch._dynamo.config.caching_precompile``, ``torch.compile`` loads a function's compiled code from disk at the
moment it wraps the function. The key is just the function's name and line, and the loaded code then serves every
backend in the process. No backend is consulted. So the patches here give each wrapped function an *owner*, which is our
backend with given settings or else ``None``, and keep the code of different owners apart.
"""

import abc
import contextlib
import functools
import gc
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import bytecode_transformation, config, symbolic_convert
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.utils import counters

from inductor_ext._core.compat.patches import Patch, PatchSet
from inductor_ext._core.settings import Settings

_UNTIL = "the key of Dynamo's precompile cache names the backend and its settings"
_PRECOMPILE: PatchSet[None] = PatchSet("precompile cache")
_KEPT_CODE = Patch(
    "loaded_code_that_is_kept",
    avoids="Loading an entry starts by dropping all code that was loaded for the function, which may be stock's.",
    until=_UNTIL,
)
_UNIQUE_NAMES = Patch(
    "unique_global_names",
    avoids="Loaded code brings the names of its globals along, which would collide with those of another entry.",
    until=_UNTIL,
)


@dataclass(frozen=True)
class Owner:
    """Our backend under one configuration. An owner without a key neither loads nor saves anything."""

    key: str | None = None
    settings: Settings | None = None


class KeyedBackend(abc.ABC):
    """A backend whose entries in the precompile cache get keys of their own."""

    @abc.abstractmethod
    def precompile_owner(self, mode: str | None = None, options: Mapping[str, Any] | None = None) -> Owner:
        """Returns the owner of a function that ``torch.compile`` wraps with these arguments."""


_running: ContextVar[Owner | None] = ContextVar("the owner of the compiled function that is running", default=None)
_wrapping: ContextVar[Owner | None] = ContextVar("the owner of the function that is being wrapped", default=None)


def install() -> None:
    """Runs when the backend is imported, which ``torch.compile`` does just before it first wraps a function for us."""
    _PRECOMPILE.apply_for_good()
    if config.caching_precompile or counters.get("dynamo_cache"):
        # Another backend may have loaded code already. Torch 2.11 lists it nowhere, but its guards can be found: they
        # are the ones that belong to no entry of Dynamo's ordinary cache.
        for guards in gc.get_objects():
            if type(guards) is GuardManagerWrapper and not _is_in_ordinary_cache(guards):
                _reserve(guards, None)


def settings_in_key() -> Settings | None:
    """Returns the settings under whose key Dynamo will save the current graph, or None if it will not save it.

    The key was made when the function was wrapped, and the environment variables may have changed since.
    """
    if owner := _running.get():
        return owner.settings
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if config.caching_precompile and tracer and tracer.output.package:
        raise RuntimeError(
            'with caching_precompile, pass backend="inductor_ext" to torch.compile directly. Called from another'
            " backend, its code would be saved under the key that stock Inductor loads."
        )
    return None


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Functions that are wrapped and called inside save nothing, and run no code from the precompile cache."""
    if config.caching_precompile:
        _make_global_names_unique()
    with config.patch(caching_precompile=False), _set(_running, Owner()):
        yield


# A compiled function may itself call torch.compile, and Dynamo must not then trace this wrapper.
@_PRECOMPILE.wraps("torch._dynamo.eval_frame.OptimizeContext.__call__", until=_UNTIL, decorator=torch._dynamo.disable)
def wrapper_with_an_owner(stock: Callable[..., Any], context: Any, fn: Any) -> Any:
    """Finds the owner of the wrapper that ``torch.compile`` makes, and activates that owner during each call of it.

    Without an owner, the other patches could not tell our code from that of another backend.
    """
    compiler: Any = innermost_backend(context.callback)
    is_wrapped = isinstance(compiler, torch._TorchCompileWrapper)
    backend, arguments = (compiler.compiler_fn, compiler.kwargs) if is_wrapped else (compiler, {})
    is_ours = isinstance(backend, KeyedBackend)
    if not is_ours and not config.caching_precompile:
        return stock(context, fn)
    # The owner is kept on the callback, because a deep copy of a module takes the callback and its key along.
    if not hasattr(context.callback, "_inductor_ext_owner"):
        context.callback._inductor_ext_owner = _owner(context, backend, arguments) if is_ours else None
    owner = context.callback._inductor_ext_owner
    if not any(getattr(hook, "func", None) is _activate for hook in context.enter_exit_hooks):
        context.enter_exit_hooks.append(functools.partial(_activate, owner))
    package = context._package
    with _set(_wrapping, owner):
        if not owner or not package or package.is_initialized():
            return stock(context, fn)
        with contextlib.ExitStack() as undo:
            undo.callback(_KEPT_CODE.put((package, "uninstall"), lambda stock: None))
            wrapped = stock(context, fn)
        if package.is_initialized():
            package.source_id  # noqa: B018 (a cached property, which has to be computed while the owner is set)
        return wrapped


@_PRECOMPILE.wraps("torch._dynamo.package.CompilePackage.source_id_from_fn", until=_UNTIL)
def key_with_its_owner(stock: Callable[..., Any], fn: Any) -> str:
    """Adds the owner's key to the key on disk, so that no other backend loads our entry. Other keys do not change."""
    owner = _wrapping.get()
    return f"{stock(fn)}-{owner.key}" if owner else stock(fn)


@_PRECOMPILE.wraps("torch._C._dynamo.eval_frame._load_precompile_entry", until=_UNTIL)
def code_reserved_for_its_owner(
    stock: Callable[..., Any], code: Any, guards: GuardManagerWrapper, *args: Any, **kwargs: Any
) -> Any:
    """Lets loaded code run only while its owner is active. It would otherwise serve every backend in the process."""
    _reserve(guards, _wrapping.get())
    return stock(code, guards, *args, **kwargs)


def _owner(context: Any, backend: KeyedBackend, arguments: Mapping[str, Any]) -> Owner:
    if not context._package:
        return Owner()
    _make_global_names_unique()
    return backend.precompile_owner(**arguments)


def _is_in_ordinary_cache(guards: Any) -> bool:
    """Whether ``guards`` belong to an entry of Dynamo's ordinary cache, and not to precompiled code.

    Dynamo gives only those guards a link back: to the function's code in torch 2.16, and to the entry up to 2.14.
    """
    return (guards.code_ref if hasattr(guards, "code_ref") else guards.cache_entry) is not None


def _reserve(guards: GuardManagerWrapper, owner: Owner | None) -> None:
    reason = "the code was precompiled for this backend, with these settings"
    guards.root.add_lambda_guard(lambda frame: _running.get() == owner, [reason], None)


@functools.cache
def _make_global_names_unique() -> None:
    """Moves the counter that numbers Dynamo's globals, such as ``__resume_at_8_2``, to a random start."""
    start, counter = uuid.uuid4().int >> 68, bytecode_transformation._unique_id_counter
    numbers: Any = iter(_UNIQUE_NAMES.wrap(counter.__next__, lambda stock: start + stock()), None)
    bytecode_transformation._unique_id_counter = numbers


def _activate(owner: Owner | None) -> Callable[[], None]:
    """Makes ``owner`` the active one. Dynamo calls this before a compiled function, and calls its result afterwards."""
    return functools.partial(_running.reset, _running.set(owner))


@contextlib.contextmanager
def _set(variable: ContextVar[Owner | None], owner: Owner | None) -> Iterator[None]:
    token = variable.set(owner)
    try:
        yield
    finally:
        variable.reset(token)
