"""Keeps our entries in Dynamo's precompile cache apart from those of other backends and other settings.

With ``torch._dynamo.config.caching_precompile``, ``torch.compile`` loads a function's compiled code from disk at the
moment it wraps the function. The key is just the function's name and line, and the loaded code then serves every
backend in the process. No backend is consulted, so ``install`` patches three of Dynamo's functions:

- ``OptimizeContext.__call__`` wraps a function. It now also finds the *owner* of the wrapper, which is this backend
  with given settings or else ``None``, and makes that owner the active one during each call of the wrapper.
- ``CompilePackage.source_id_from_fn`` gives the key on disk. Ours gains the owner's key, and others stay as they are.
- ``_load_precompile_entry`` attaches loaded code to a function. The code now runs only while its owner is active.
"""

import contextlib
import functools
import gc
import hashlib
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo import eval_frame as frame_evaluation
from torch._dynamo import bytecode_transformation, config, symbolic_convert
from torch._dynamo.eval_frame import OptimizeContext, innermost_backend
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.package import CompilePackage
from torch._dynamo.utils import counters

from inductor_ext._errors import naming_untested_torch
from inductor_ext._settings import Settings

# Takes torch.compile's ``mode`` and ``options``, and returns our settings and Inductor's.
Configure = Callable[..., tuple[Settings, dict[str, Any]]]


@dataclass(frozen=True)
class Owner:
    """This backend under one configuration. Without a key it neither loads nor saves anything."""

    key: str | None = None
    settings: Settings | None = None


_running: ContextVar[Owner | None] = ContextVar("the owner of the compiled function that is running", default=None)
_wrapping: ContextVar[Owner | None] = ContextVar("the owner of the function that is being wrapped", default=None)


def install(backend: object, configure: Configure) -> None:
    """Runs when the backend is imported, which ``torch.compile`` does just before it first wraps a function for us."""
    _patch_wrapping(backend, configure)
    _patch_key()
    _patch_loading()
    if config.caching_precompile or counters.get("dynamo_cache"):
        # Another backend may have loaded code already. Torch 2.11 lists it nowhere, but its guards can be found: they
        # are the ones that belong to no entry of Dynamo's ordinary cache.
        for guards in gc.get_objects():
            if type(guards) is GuardManagerWrapper and not _is_in_ordinary_cache(guards):
                _reserve(guards, None)


def settings_in_key() -> Settings | None:
    """The settings under whose key Dynamo will save the graph that is being compiled, if it will save it.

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


def _patch_wrapping(backend: object, configure: Configure) -> None:
    stock = OptimizeContext.__call__

    @functools.wraps(stock)
    def wrap(context: Any, fn: Any) -> Any:
        arguments = _arguments_for(backend, innermost_backend(context.callback))
        if arguments is None and not config.caching_precompile:
            return stock(context, fn)
        # The owner is kept on the callback, because a deep copy of a module takes the callback and its key along.
        if not hasattr(context.callback, "_inductor_ext_owner"):
            context.callback._inductor_ext_owner = None if arguments is None else _owner(context, configure, arguments)
        owner = context.callback._inductor_ext_owner
        if not any(getattr(hook, "func", None) is _activate for hook in context.enter_exit_hooks):
            context.enter_exit_hooks.append(functools.partial(_activate, owner))
        package = context._package
        with _set(_wrapping, owner):
            if not owner or not package or package.is_initialized():
                return stock(context, fn)
            # Loading starts by dropping all code that was loaded for the function before, which may be stock's.
            with mock.patch.object(package, "uninstall"):
                wrapped = stock(context, fn)
            if package.is_initialized():
                package.source_id  # noqa: B018 (a cached property, which has to be computed while the owner is set)
            return wrapped

    # A compiled function may itself call torch.compile, and Dynamo must not then trace this wrapper.
    OptimizeContext.__call__ = torch._dynamo.disable(wrap)  # type: ignore[method-assign]


def _patch_key() -> None:
    stock = CompilePackage.source_id_from_fn

    @functools.wraps(stock)
    def key_of(fn: Any) -> str:
        owner = _wrapping.get()
        return f"{stock(fn)}-{owner.key}" if owner else stock(fn)

    CompilePackage.source_id_from_fn = staticmethod(key_of)  # type: ignore[method-assign]


def _patch_loading() -> None:
    stock = frame_evaluation._load_precompile_entry

    def load(code: Any, guards: GuardManagerWrapper, *args: Any, **kwargs: Any) -> Any:
        _reserve(guards, _wrapping.get())
        return stock(code, guards, *args, **kwargs)

    frame_evaluation._load_precompile_entry = load  # type: ignore[assignment]


def _arguments_for(backend: object, compiler: Any) -> Mapping[str, Any] | None:
    """The ``mode`` and ``options`` that ``compiler`` will pass to ``backend``, or None if it is another backend."""
    if isinstance(compiler, torch._TorchCompileWrapper):
        return compiler.kwargs if compiler.compiler_fn is backend else None
    return {} if compiler is backend else None


def _owner(context: Any, configure: Configure, arguments: Mapping[str, Any]) -> Owner:
    """Its key holds all that our passes add to the keys of Inductor's caches, and the Inductor options in use."""
    if not context._package:
        return Owner()
    with naming_untested_torch():
        from inductor_ext._passes import graph_passes

        _make_global_names_unique()
        settings, patches = configure(**arguments)
        with torch._inductor.config.patch(patches):
            passes = graph_passes(settings)
    keys = [each.uuid() for each in passes.values()]
    options = {name: value.uuid() if hasattr(value, "uuid") else value for name, value in patches.items()}
    if not all(keys):  # A user's pass has no uuid(), so no other process may load what this one saves.
        return Owner(uuid.uuid4().hex, settings)
    return Owner(hashlib.sha256(repr((keys, sorted(options.items()))).encode()).hexdigest(), settings)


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
    """Moves the counter that numbers Dynamo's globals, such as ``__resume_at_8_2``, to a random start.

    Loaded code brings along the names that it had in the process that saved it. With two entries for one function,
    a counter that always starts at zero would make those names collide with each other and with new ones.
    """
    bytecode_transformation._unique_id_counter = itertools.count(uuid.uuid4().int >> 68)


def _activate(owner: Owner | None) -> Callable[[], None]:
    """Dynamo calls this before a compiled function, and what it returns afterwards."""
    return functools.partial(_running.reset, _running.set(owner))


@contextlib.contextmanager
def _set(variable: ContextVar[Owner | None], owner: Owner | None) -> Iterator[None]:
    token = variable.set(owner)
    try:
        yield
    finally:
        variable.reset(token)
